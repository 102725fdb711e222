"""A real API server on a thread, with tokens."""

import secrets

import httpx

from oncebox_core import access
from oncebox_core.access import Role
from oncebox_service.server import ApiServer
from oncebox_service.settings import load_settings
from tests.support.box import PartThread
from tests.support.waiting import until


def new_token(box, *roles, kinds=(), name=None, tenants=()):
    name = name or f"{roles[0]}-{secrets.token_hex(3)}"
    return box.outbox.database.run(
        access.create_token, name, list(map(Role, roles)), "test", kinds, None, tenants
    )


class Api:
    def __init__(self, box, url=None, database_url=None, **settings):
        self._box = box
        if url is None:
            server = ApiServer(database_url or box.url, load_settings(**{"port": 0} | settings))
            box.callback(PartThread(server).stop)
            until(lambda: server.is_ready)
        self.url = url or server.url

    def client(self, *roles, token=None, **options):
        """With no role and no token, it sends no credential."""
        token = token or (roles and new_token(self._box, *roles, **options))
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        limits = httpx.Limits(max_connections=200)
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=90, limits=limits, verify=False
        )
        return self._box.enter_context(client)


def post(client, kind="charge", key="ORD-1", payload=None, **headers):
    headers = {"Idempotency-Key": key} | {k.replace("_", "-"): v for k, v in headers.items()}
    return client.post(f"/v1/tools/{kind}", json=payload or {"amount": 5}, headers=headers)
