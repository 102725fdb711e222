"""Sign in with a token, and sign out."""

from urllib.parse import unquote

import msgspec
from fastapi import Request, Response

from oncebox.errors import Forbidden, InvalidInput, Unauthenticated
from oncebox_core.store.access import sessions, tokens
from oncebox_core.store.access.callers import Caller
from oncebox_service.api.requests import backend_for_signing_in
from oncebox_service.console import cookies
from oncebox_service.console.pages import (
    Form,
    go_to,
    own_path,
    page_router,
    read_form,
    render,
    sign_in_page,
)

router = page_router()


class _Kept(msgspec.Struct):
    to: str
    form: dict[str, str]


def _offer_again(request: Request, kept: str, secret: str) -> Response:
    """A form that was kept is shown once more, and is sent only if the person says so."""
    try:
        found = msgspec.json.decode(kept, type=_Kept)
    except msgspec.DecodeError:
        raise InvalidInput("The form could not be read. Reload the page and try again.") from None
    context = {
        "to": own_path(found.to),
        "form": found.form,
        "proof": cookies.proof(secret),
        "me": None,
    }
    return render(request, "again", context)


async def begin_session(request: Request, who: str | Caller, next: str, kept: str = "") -> Response:
    """`who` is a token's digest, or a person. The cookie is new, so none set earlier is of use."""
    secret, seconds = cookies.fresh(), request.app.state.settings.session
    await backend_for_signing_in(request).run(sessions.end, tokens.digest(cookies.read(request)))
    await backend_for_signing_in(request).run(sessions.begin, tokens.digest(secret), who, seconds)
    response = _offer_again(request, kept, secret) if kept else go_to(own_path(next))
    cookies.write(request, response, secret, seconds)
    return response


@router.get("/sign-in")
async def ask(request: Request, next: str = "/", ended: bool = False) -> Response:
    error = "Your session had ended, so nothing was changed. Sign in again." if ended else None
    return sign_in_page(request, next, error)


@router.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    digest, next = tokens.digest(form.get("token", "").strip()), form.get("next", "/")
    kept = unquote(form.get("kept", ""))
    try:
        await backend_for_signing_in(request).authenticate(digest)
    except Unauthenticated as error:
        return sign_in_page(request, next, str(error), 403, kept)
    return await begin_session(request, digest, next, kept)


@router.post("/sign-in/again")
async def go_on(request: Request) -> Response:
    """The person has signed in through another tab, so this page's proof is out of date."""
    kept, secret = unquote((await read_form(request)).get("kept", "")), cookies.read(request)
    if not cookies.is_from_our_page(request):
        raise Forbidden("This form is from another site. Reload the page and try again.")
    if (
        await backend_for_signing_in(request).run(sessions.find_caller, tokens.digest(secret))
        is None
    ):
        return sign_in_page(request, "/", "You are not signed in yet.", 403, kept)
    return _offer_again(request, kept, secret)


@router.post("/sign-out")
async def sign_out(request: Request, _: Form) -> Response:
    await backend_for_signing_in(request).run(sessions.end, tokens.digest(cookies.read(request)))
    response = go_to("/sign-in")
    cookies.write(request, response, "", 0)
    if request.app.state.settings.oidc_issuer:
        cookies.note_leaving(request, response)
    return response
