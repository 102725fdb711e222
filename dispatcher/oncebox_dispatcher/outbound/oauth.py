"""OAuth2 access tokens, fetched by Authlib.

A provider may take each refresh token only once. So processes refresh in turn, and share what they get
through the database, sealed with the credentials that they were all given.
"""

import asyncio
import base64
import hmac
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from oncebox.shared.database import Database
from oncebox.shared.jsontext import encode
from oncebox.shared.outcomes import NotSent
from oncebox.shared.transactions import Transaction, await_from_bridge, decode
from oncebox_core import access
from oncebox_core.catalog import OAuth2, Scope
from oncebox_dispatcher.outbound.requests import server_url

_RENEW_AT_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class Grant:
    """OAuth2 credentials. Equal grants share a token, so the tenant is a field, to keep tenants apart."""

    tenant: str
    token_url: str = field(repr=False)
    client_id: str
    client_secret: str = field(repr=False)
    refresh_token: str | None = field(repr=False)
    scope: str | None
    method: str
    params: tuple[tuple[str, str], ...] = field(repr=False)

    @classmethod
    def of(cls, oauth2: OAuth2, scope: Scope) -> "Grant":
        params = oauth2.params | ({"audience": oauth2.audience} if oauth2.audience else {})
        return cls(
            scope.values["tenant"],
            server_url(oauth2.token_url, scope),
            oauth2.client_id.text(scope),
            oauth2.client_secret.text(scope),
            oauth2.refresh_token.text(scope) if oauth2.refresh_token else None,
            oauth2.scope,
            oauth2.auth_method,
            tuple((name, value.text(scope)) for name, value in params.items()),
        )


@dataclass(frozen=True, slots=True)
class _Tokens:
    access: str = field(repr=False)
    refresh: str | None = field(repr=False)
    good_until: float
    number: int = 0  # It counts the refreshes.


class AccessToken:
    """Without a `database`, this process keeps its tokens to itself."""

    def __init__(self, grant: Grant, database: Database | None) -> None:
        self._grant, self._database = grant, database
        self._tokens = _Tokens("", grant.refresh_token, 0)
        self._fetching: asyncio.Task[str | NotSent] | None = None

    def discard(self, value: str) -> None:
        if value == self._tokens.access:
            self._tokens = replace(self._tokens, good_until=0)

    async def get(self, timeout: float, tls: ssl.SSLContext, proxy: str | None) -> str | NotSent:
        """Calls that need a token at the same moment share one request for it."""
        if time.time() < self._tokens.good_until:
            return self._tokens.access
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(timeout, tls, proxy))
        fetched = await asyncio.shield(self._fetching)
        return fetched if isinstance(fetched, str) else NotSent(fetched.reason)

    async def _fetch(self, timeout: float, tls: ssl.SSLContext, proxy: str | None) -> str | NotSent:
        # This is imported late, since it is slow to import and few kinds need it.
        from authlib.integrations.httpx_client import OAuthError

        ask = partial(self._ask, timeout, tls, proxy)
        try:
            if self._grant.refresh_token and self._database:
                await self._database.run_async(self._in_turn, ask, timeout)
            else:
                self._tokens = await ask()
        except Exception as error:  # Its text may quote a credential.
            cause = str(error.error)[:60] if isinstance(error, OAuthError) else type(error).__name__
            return NotSent(f"Could not get an OAuth2 token: {cause}.")
        return self._tokens.access

    def _in_turn(
        self, tx: Transaction, ask: Callable[[], Awaitable[_Tokens]], timeout: float
    ) -> None:
        from cryptography.fernet import Fernet

        grant = self._grant
        given = encode([grant.token_url, grant.client_id, grant.refresh_token])
        seal = Fernet(base64.urlsafe_b64encode(hmac.digest(given, b"key", "sha256")))
        name, use = hmac.digest(given, b"name", "sha256").hex(), repr((grant.scope, grant.params))
        if sealed := access.lock_oauth_tokens(tx, name, 2 * timeout + 5):
            their_use, theirs = decode(tuple[str, _Tokens], seal.decrypt(sealed).decode())
            # The stored ones are older than this process's own if its last commit failed.
            if theirs.number > self._tokens.number:
                self._tokens = theirs if their_use == use else replace(theirs, good_until=0)
        if time.time() >= self._tokens.good_until:
            self._tokens = await_from_bridge(ask())
        access.store_oauth_tokens(tx, name, seal.encrypt(encode([use, self._tokens])).decode())

    async def _ask(self, timeout: float, tls: ssl.SSLContext, proxy: str | None) -> _Tokens:
        from authlib.integrations.httpx_client import AsyncOAuth2Client

        grant, refresh = self._grant, self._tokens.refresh
        params: dict[str, Any] = dict(grant.params)
        async with (
            asyncio.timeout(timeout),
            AsyncOAuth2Client(
                grant.client_id,
                grant.client_secret,
                token_endpoint_auth_method=grant.method,
                scope=grant.scope,
                verify=tls,
                proxy=proxy,
                trust_env=False,
                timeout=timeout,
            ) as client,
        ):
            if refresh:
                token = await client.refresh_token(grant.token_url, refresh, **params)
            else:
                params.setdefault("grant_type", "client_credentials")
                token = await client.fetch_token(grant.token_url, **params)
        good_until = time.time() + float(token.get("expires_in") or 3600) * _RENEW_AT_SHARE
        refresh = refresh and (token.get("refresh_token") or refresh)
        return _Tokens(str(token["access_token"]), refresh, good_until, self._tokens.number + 1)
