"""OAuth2 access tokens, fetched by Authlib and kept in memory alone."""

import asyncio
import ssl
import time
from dataclasses import dataclass, field
from typing import Any

from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.senders import OAuth2
from oncebox_dispatcher.outbound.hosts import server_url
from oncebox_dispatcher.outcomes import NotSent

_RENEW_AT_SHARE = 0.8


@dataclass(frozen=True, slots=True)
class Grant:
    """Equal grants share a token. It names its tenant, so that two tenants never do."""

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


class AccessToken:
    def __init__(self, grant: Grant) -> None:
        self._grant = grant
        self._refresh_token = grant.refresh_token
        self._value: str | None = None
        self._good_until = 0.0
        self._fetching: asyncio.Task[str | NotSent] | None = None

    def discard(self, value: str) -> None:
        if value == self._value:
            self._value = None

    async def get(self, timeout: float, tls: ssl.SSLContext, proxy: str | None) -> str | NotSent:
        """Calls that need a token at the same moment share one request for it."""
        if self._value is not None and time.monotonic() < self._good_until:
            return self._value
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(timeout, tls, proxy))
        fetched = await asyncio.shield(self._fetching)
        return fetched if isinstance(fetched, str) else NotSent(fetched.reason)

    async def _fetch(self, timeout: float, tls: ssl.SSLContext, proxy: str | None) -> str | NotSent:
        # This is imported late, since it is slow to import and few kinds need it.
        from authlib.integrations.httpx_client import AsyncOAuth2Client, OAuthError

        grant = self._grant
        params: dict[str, Any] = dict(grant.params)
        try:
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
                if self._refresh_token:
                    token = await client.refresh_token(
                        grant.token_url, self._refresh_token, **params
                    )
                else:
                    params.setdefault("grant_type", "client_credentials")
                    token = await client.fetch_token(grant.token_url, **params)
            self._value = value = str(token["access_token"])
            lifetime = float(token.get("expires_in") or 3600)
        except Exception as error:  # Its text may quote a credential.
            cause = str(error.error)[:60] if isinstance(error, OAuthError) else type(error).__name__
            return NotSent(f"Could not get an OAuth2 token: {cause}.")
        self._good_until = time.monotonic() + lifetime * _RENEW_AT_SHARE
        if self._refresh_token:
            self._refresh_token = token.get("refresh_token") or self._refresh_token
        return value
