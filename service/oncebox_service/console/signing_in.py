"""Sign in with a token, and sign out."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.middleware.sessions import SessionMiddleware

from oncebox.errors import Forbidden, InvalidInput, Unauthenticated
from oncebox.shared.limits import checked_name
from oncebox_core import access
from oncebox_core.access import Caller
from oncebox_dispatcher.telemetry import log, where_raised
from oncebox_service.api.requests import backend_for_signing_in
from oncebox_service.console import pages
from oncebox_service.settings import Settings

router = pages.page_router()


def _offer_again(request: Request, kept: str, secret: str) -> Response:
    try:
        found = msgspec.json.decode(kept, type=pages.KeptForm)
    except msgspec.DecodeError:
        raise InvalidInput("The form could not be read. Reload the page and try again.") from None
    return pages.offer_again(request, found, secret)


async def begin_session(request: Request, who: str | Caller, next: str, kept: str = "") -> Response:
    """Sign in a token's digest or a person. The cookie is always new, which prevents session fixation."""
    secret, seconds = pages.new_secret(), request.app.state.settings.session
    await backend_for_signing_in(request).run(
        access.end_session, access.digest_of(pages.session_cookie(request))
    )
    await backend_for_signing_in(request).run(
        access.begin_session, access.digest_of(secret), who, seconds
    )
    response = _offer_again(request, kept, secret) if kept else pages.go_to(pages.own_path(next))
    pages.set_session_cookie(request, response, secret, seconds)
    return response


@router.get("/sign-in")
async def ask(request: Request, next: str = "/", ended: bool = False) -> Response:
    error = "Your session had ended, so nothing was changed. Sign in again." if ended else None
    return pages.sign_in_page(request, next, error)


@router.post("/sign-in")
async def sign_in(request: Request, form: pages.Form) -> Response:
    digest, next = access.digest_of(form.get("token", "").strip()), form.get("next", "/")
    kept = unquote(form.get("kept", ""))
    try:
        await backend_for_signing_in(request).authenticate(digest)
    except Unauthenticated as error:
        return pages.sign_in_page(request, next, str(error), 403, kept)
    return await begin_session(request, digest, next, kept)


@router.post("/sign-in/again")
async def go_on(request: Request) -> Response:
    """The person has signed in through another tab, so this page's proof is out of date."""
    kept, secret = (
        unquote((await pages.read_form(request)).get("kept", "")),
        pages.session_cookie(request),
    )
    if not pages.is_from_our_page(request):
        raise Forbidden("This form is from another site. Reload the page and try again.")
    if (
        await backend_for_signing_in(request).run(
            access.caller_of_session, access.digest_of(secret)
        )
        is None
    ):
        return pages.sign_in_page(request, "/", "You are not signed in yet.", 403, kept)
    return _offer_again(request, kept, secret)


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    if not pages.is_from_our_page(request):  # Our own page may be of a session that has ended.
        pages.require_own_form(request, (await pages.read_form(request)).get("proof", ""))
    await backend_for_signing_in(request).run(
        access.end_session, access.digest_of(pages.session_cookie(request))
    )
    response = pages.go_to("/sign-in")
    pages.set_session_cookie(request, response, "", 0)
    if request.app.state.settings.oidc_issuer:
        pages.note_leaving(request, response)
    return response


_CALLBACK = "/sign-in/callback"
_FLOW_SECONDS = 600


def add_oidc(app: FastAPI, settings: Settings) -> None:
    from authlib.integrations.starlette_client import OAuth

    assert settings.public_url
    router, callback = pages.page_router(), str(settings.public_url).rstrip("/") + _CALLBACK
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
        request.session["next"] = pages.own_path(next[:1000])
        # The provider's own session outlives ours, and would let the next person in as the last.
        asked = {"prompt": "login"} if pages.someone_left(request) else {}
        try:
            redirect: Response = await provider.authorize_redirect(request, callback, **asked)
        except Exception as error:
            return _failed(request, error)
        return redirect

    @router.get(_CALLBACK)
    async def come_back(request: Request) -> Response:
        # Authlib would keep the keys, and miss a new one that has the name of the old.
        provider.server_metadata.pop("jwks", None)
        try:
            claims = (await provider.authorize_access_token(request))["userinfo"]
        except Exception as error:
            return _failed(request, error)
        next = request.session.pop("next", "/")
        try:
            caller = _caller(claims, settings)
        except Forbidden as error:
            response = pages.sign_in_page(request, next, str(error), 403)
            pages.note_leaving(request, response)  # They may have another account to try.
            return response
        response = await begin_session(request, caller, next)
        pages.note_leaving(request, response, has_left=False)
        return response

    app.include_router(router)
    # This cookie holds only a sign-in's state and nonce. Every replica has the secret that signs it.
    app.add_middleware(
        SessionMiddleware,
        secret_key=f"oncebox flow {settings.oidc_client_secret}",
        session_cookie="oncebox_flow",
        max_age=_FLOW_SECONDS,
        path=f"{settings.root}/sign-in",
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
    return pages.sign_in_page(request, "/", message, 403)


def _require_own_address(claims: Mapping[str, Any]) -> None:
    """Require a verified mail address, since rules and roles name people by it."""
    address = claims.get("email")
    if claims.get("email_verified") in (False, "false"):
        raise Forbidden(
            f"Your identity provider has not verified {address}. Verify it there first."
        )
    is_entra = "tid" in claims and "oid" in claims
    if is_entra and claims.get("xms_edov") not in (True, "true", "1"):
        raise Forbidden(
            f"Microsoft Entra lets an address be edited, and does not vouch for {address}. "
            "Have the optional claim xms_edov added to the ID token, or ONCEBOX_OIDC_NAME_CLAIM set to oid."
        )


def _caller(claims: Mapping[str, Any], settings: Settings) -> Caller:
    name = claims.get(settings.oidc_name_claim)
    if not isinstance(name, str) or not name:
        raise Forbidden(
            f"Your identity provider sent no {settings.oidc_name_claim}. "
            "Have ONCEBOX_OIDC_SCOPE or ONCEBOX_OIDC_NAME_CLAIM corrected."
        )
    if "email" in (settings.oidc_name_claim, settings.oidc_groups_claim):
        _require_own_address(claims)
    is_left_out = "groups" in (claims.get("_claim_names") or ()) or claims.get("hasgroups")
    if is_left_out and settings.oidc_groups_claim not in claims:
        raise Forbidden(
            f"{name} is in too many groups for the identity provider to list them. "
            "Have it assign app roles, and ONCEBOX_OIDC_GROUPS_CLAIM set to roles."
        )
    if settings.oidc_groups_claim not in claims:
        raise Forbidden(
            f"Your identity provider sent no {settings.oidc_groups_claim} claim, so {name} is in "
            "no group that has a role here. "
            "Have ONCEBOX_OIDC_GROUPS_CLAIM checked. Google sends no groups, so use email or hd there."
        )
    groups = claims[settings.oidc_groups_claim] or []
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
