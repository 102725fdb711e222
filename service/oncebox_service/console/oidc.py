"""Sign in through OpenID Connect. Authlib runs the flow and checks the ID token."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.middleware.sessions import SessionMiddleware

from oncebox._limits import checked_name
from oncebox.errors import Forbidden
from oncebox_core.store.access.callers import Caller
from oncebox_dispatcher.telemetry.logs import log, where_raised
from oncebox_service.console.pages import page_router
from oncebox_service.console.signing_in import begin_session, own_path, sign_in_page
from oncebox_service.runtime.settings import Settings

_CALLBACK = "/sign-in/callback"
_FLOW_SECONDS = 600


def add_oidc(app: FastAPI, settings: Settings) -> None:
    from authlib.integrations.starlette_client import OAuth

    assert settings.public_url
    router, callback = page_router(), str(settings.public_url).rstrip("/") + _CALLBACK
    issuer = str(settings.oidc_issuer).rstrip("/")
    provider = OAuth().register(
        "oidc",
        client_id=settings.oidc_client_id,
        client_secret=settings.oidc_client_secret,
        server_metadata_url=f"{issuer}/.well-known/openid-configuration",
        client_kwargs={
            "scope": settings.oidc_scope,
            "code_challenge_method": "S256",
            "timeout": 10,
        },
    )

    @router.get("/sign-in/oidc")
    async def leave(request: Request, next: str = "/") -> Response:
        request.session["next"] = own_path(next[:1000])
        try:
            redirect: Response = await provider.authorize_redirect(request, callback)
        except Exception as error:
            return _failed(request, error)
        return redirect

    @router.get(_CALLBACK)
    async def come_back(request: Request) -> Response:
        try:
            claims = (await provider.authorize_access_token(request))["userinfo"]
        except Exception as error:
            return _failed(request, error)
        try:
            caller = _caller(claims, settings)
        except Forbidden as error:
            return sign_in_page(request, "/", str(error), 403)
        return await begin_session(request, caller, request.session.pop("next", "/"))

    app.include_router(router)
    # It holds only a flow's state and nonce. Every replica has the secret that signs it.
    app.add_middleware(
        SessionMiddleware,
        secret_key=f"oncebox flow {settings.oidc_client_secret}",
        session_cookie="oncebox_flow",
        max_age=_FLOW_SECONDS,
        path="/sign-in",
        https_only=settings.public_url.scheme == "https",
    )


def _failed(request: Request, error: Exception) -> Response:
    """The libraries raise many types, and their messages may quote a token."""
    code = str(getattr(error, "error", "") or type(error).__name__)[:60]
    log.warning("could not sign in through OpenID Connect", code=code, error=where_raised(error))
    message = (
        f"Signing in through your identity provider failed ({code}). Try again. "
        "If it persists, have the ONCEBOX_OIDC_ settings checked."
    )
    return sign_in_page(request, "/", message, 403)


def _caller(claims: Mapping[str, Any], settings: Settings) -> Caller:
    name = claims.get(settings.oidc_name_claim)
    if not isinstance(name, str) or not name:
        raise Forbidden(
            f"Your identity provider sent no {settings.oidc_name_claim}. "
            "Have ONCEBOX_OIDC_SCOPE or ONCEBOX_OIDC_NAME_CLAIM corrected."
        )
    # Rules name approvers by this, so it must not be an address that anyone could claim.
    if settings.oidc_name_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise Forbidden(f"Your identity provider has not verified {name}. Verify it there first.")
    groups = claims.get(settings.oidc_groups_claim) or []
    groups = groups if isinstance(groups, list) else [groups]
    held = [
        found for group in groups for each in settings.oidc_roles if (found := each.given_to(group))
    ]
    if not held:
        raise Forbidden(
            f"{name} is in no group that has a role here. Ask to be added to one, or have "
            f"ONCEBOX_OIDC_ROLES and the ID token's {settings.oidc_groups_claim} claim checked."
        )
    unlimited = {role for role, tenant in held if tenant is None}
    limits = {
        role: tuple(sorted({tenant for each, tenant in held if each == role and tenant}))
        for role, _ in held
        if role not in unlimited
    }
    return Caller(
        checked_name("name", f"user:{name}"), frozenset({*unlimited, *limits}), None, limits
    )
