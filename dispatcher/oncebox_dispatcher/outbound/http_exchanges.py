"""Make a rendered request, with its endpoint's credentials and route. For senders and sources alike."""

import base64
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from functools import partial

from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.senders import Endpoint
from oncebox_dispatcher.outbound.http_requests import Request
from oncebox_dispatcher.outbound.http_transports import Response, exchange, exchange_without_body
from oncebox_dispatcher.outbound.oauth import Grant
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.outbound.routes import route_for
from oncebox_dispatcher.outcomes import Hold, NotSent, Unknown
from oncebox_dispatcher.secrets import Secrets

Exchange = Callable[[], Awaitable[Response | NotSent | Unknown]]


def prepare_exchange(
    endpoint: Endpoint,
    request: Request,
    scope: Scope,
    secrets: Secrets,
    resources: Resources,
    timeout: float,
    *,
    fresh: bool = False,
    with_proof: bool = True,
    may_start: Callable[[], bool] = lambda: True,
) -> Exchange:
    has_tls = request.url.startswith("https:") or endpoint.oauth2 is not None
    route = route_for(endpoint.tls, endpoint.proxy, scope, has_tls=has_tls)
    send: Exchange
    if with_proof and not request.body:
        send = partial(exchange_without_body, request, timeout, resources.tls(route), route.proxy)
    else:
        client = resources.client(timeout, route, fresh=fresh)
        send = partial(exchange, request, timeout, client, with_proof=with_proof)
    if endpoint.basic:
        login = f"{endpoint.basic.username.text(scope)}:{endpoint.basic.password.text(scope)}"
        secrets.hide(credentials := base64.b64encode(login.encode()).decode())
        request.headers["Authorization"] = f"Basic {credentials}"
    if endpoint.oauth2 is None:
        return send
    tls = resources.tls(route)
    access_token = resources.access_token(Grant.of(endpoint.oauth2, scope))

    async def send_with_token() -> Response | NotSent | Unknown:
        token = await access_token.get(timeout, tls, route.proxy)
        if isinstance(token, NotSent):
            return token
        if not may_start():
            return NotSent("Fetching a token took most of the lease, so the call was not started.")
        secrets.hide(token)
        request.headers["Authorization"] = f"Bearer {token}"
        response = await send()
        if isinstance(response, Response) and response.status == 401:
            access_token.discard(token)
        return response

    return send_with_token


def sign(
    request: Request, signers: list[Template], scope: Scope, message_id: str, now: int
) -> None:
    """Sign by Standard Webhooks. While a secret is being rotated, the old and the new one both sign."""
    signatures = [
        signature(signer, scope, message_id, str(now), request.body or b"") for signer in signers
    ]
    request.headers |= {
        "webhook-id": message_id,
        "webhook-timestamp": str(now),
        "webhook-signature": " ".join(signatures),
    }


def signature(signer: Template, scope: Scope, message_id: str, timestamp: str, body: bytes) -> str:
    try:
        key = base64.b64decode(signer.text(scope).removeprefix("whsec_") + "==")
    except ValueError:
        key = b""
    if len(key) < 16:
        raise Hold(
            f"{signer.source} is not a signing secret: whsec_ and 24 bytes or more in base64."
        )
    signed = f"{message_id}.{timestamp}.".encode() + body
    return f"v1,{base64.b64encode(hmac.digest(key, signed, hashlib.sha256)).decode()}"
