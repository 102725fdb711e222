"""Sign in with a token, and sign out."""

import re

from fastapi import Request, Response

from oncebox.errors import Unauthenticated
from oncebox_core.store.access import sessions, tokens
from oncebox_core.store.access.callers import Caller
from oncebox_service.api.requests import backend_for_signing_in
from oncebox_service.console import cookies
from oncebox_service.console.pages import Form, go_to, page_router, render

router = page_router()


def own_path(given: str) -> str:
    """Where to go after signing in: never to another site."""
    return given if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", given) else "/"


def sign_in_page(request: Request, next: str, error: str | None, status: int = 200) -> Response:
    secret = cookies.read(request) or cookies.fresh()
    context = {
        "next": own_path(next),
        "error": error,
        "proof": cookies.proof(secret),
        "has_oidc": bool(request.app.state.settings.oidc_issuer),
    }
    response = render(request, "sign_in", context, status)
    if not cookies.read(request):
        cookies.write(request, response, secret)
    return response


async def begin_session(request: Request, who: str | Caller, next: str) -> Response:
    """`who` is a token's digest, or a person. The cookie is new, so none set earlier is of use."""
    secret, seconds = cookies.fresh(), request.app.state.settings.session
    await backend_for_signing_in(request).run(sessions.end, tokens.digest(cookies.read(request)))
    await backend_for_signing_in(request).run(sessions.begin, tokens.digest(secret), who, seconds)
    response = go_to(own_path(next))
    cookies.write(request, response, secret, seconds)
    return response


@router.get("/sign-in")
async def ask(request: Request, next: str = "/", ended: bool = False) -> Response:
    error = "Your session had ended, so nothing was changed. Sign in again." if ended else None
    return sign_in_page(request, next, error)


@router.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    digest, next = tokens.digest(form.get("token", "").strip()), form.get("next", "/")
    try:
        await backend_for_signing_in(request).authenticate(digest)
    except Unauthenticated as error:
        return sign_in_page(request, next, str(error), 403)
    return await begin_session(request, digest, next)


@router.post("/sign-out")
async def sign_out(request: Request, _: Form) -> Response:
    await backend_for_signing_in(request).run(sessions.end, tokens.digest(cookies.read(request)))
    response = go_to("/sign-in")
    cookies.write(request, response, "", 0)
    return response
