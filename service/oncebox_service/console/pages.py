"""What every page shares: who is looking, the frame around it, its headers and its errors."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from oncebox import _http_errors
from oncebox._jsontext import dumps
from oncebox._postgres.database import DATABASE_ERRORS, cause_of, sqlstate
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, NotFound, OnceboxError, Unauthenticated
from oncebox.states import State
from oncebox_core.store import guards, kinds
from oncebox_core.store.access import sessions, tokens
from oncebox_core.store.access.callers import RIGHTS, Caller
from oncebox_core.store.effects import search
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.rewinds import gaps
from oncebox_dispatcher.telemetry.logs import log_outage
from oncebox_service.api.requests import admit, backend_for_signing_in, backend_of, limited_body
from oncebox_service.console import cookies
from oncebox_service.console.templating import MOST_COUNTED, templates

Context = dict[str, Any]
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
NO_SUCH_PAGE = NotFound("There is no such page. Check its address.")
_TIMED_OUT = "57014"


@dataclass(frozen=True, slots=True)
class Visit:
    request: Request
    caller: Caller

    def go_to(self, path: str, **query: object) -> Response:
        """The tenant that is chosen stays so."""
        tenant = self.request.state.tenant
        return go_to(path, **{"tenant": tenant} | query if tenant else query)

    async def page(
        self, name: str, read: Callable[[Transaction], Context], status: int = 200
    ) -> Response:
        def with_frame(tx: Transaction) -> Context:
            guards.limit_statements(tx, 15)
            waiting = {
                state: search.count(tx, Filter(self.caller.kinds, (state,)), MOST_COUNTED)
                for state in (State.AWAITING_APPROVAL, State.IN_DOUBT)
            }
            frame = {"has_tenants": kinds.any_per_tenant(tx), "is_rewound": gaps.is_rewound(tx)}
            return {"waiting": waiting, **frame, **read(tx)}

        return render(self.request, name, await backend_of(self.request).run(with_frame), status)


async def _visit(request: Request) -> Visit:
    digest = tokens.digest(cookies.read(request))
    caller = await backend_for_signing_in(request).run(sessions.find_caller, digest)
    if caller is None:
        raise Unauthenticated("Sign in first.")
    request.state.caller = caller
    caller.require_overview()
    # An empty filter is none, since that is what a form sends.
    tenant = (
        request.path_params.get("tenant") or request.query_params.get("tenant", "").strip() or None
    )
    verb = request.path_params.get("verb")
    return Visit(request, admit(request, caller, tenant, verb if verb in RIGHTS else None))


async def read_form(request: Request) -> dict[str, str]:
    try:
        text = (await limited_body(request)).decode()
        form = dict(parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=1000))
    except ValueError as error:
        if isinstance(error, OnceboxError):
            raise
        raise InvalidInput("The form could not be read. Reload the page and try again.") from None
    return {name: value.replace("\r\n", "\n") for name, value in form.items()}


async def _form(request: Request) -> dict[str, str]:
    form = await read_form(request)
    cookies.require_own_form(request, form.get("proof", ""))
    return form


SignedIn = Annotated[Visit, Depends(_visit)]
Form = Annotated[dict[str, str], Depends(_form)]


def render(request: Request, name: str, context: Context, status: int = 200) -> Response:
    frame: Context = {
        "me": getattr(request.state, "caller", None),
        "tenant": getattr(request.state, "tenant", None),
        "has_tenants": False,
        "is_rewound": False,
        "path": request.url.path,
        "root": request.app.state.settings.root,
        "filters": [
            each
            for each in request.query_params.multi_items()
            if each[0] not in ("tenant", "cursor", "page", "did")
        ],
        "proof": cookies.proof(cookies.read(request)),
        "waiting": {},
        "error": None,
    }
    return HTMLResponse(
        templates.get_template(f"{name}.html").render(frame | context),
        status,
        _headers_for(request),
    )


def _headers_for(request: Request) -> dict[str, str]:
    """The address of an approver's link is its secret."""
    is_link = request.url.path.startswith("/approve/")
    return HEADERS | ({"Referrer-Policy": "no-referrer"} if is_link else {})


def go_to(path: str, **query: object) -> Response:
    path, mark, place = path.partition("#")
    return RedirectResponse(
        (f"{path}?{urlencode(query)}" if query else path) + mark + place, 303, HEADERS
    )


def status_of(error: OnceboxError) -> int:
    return int(_http_errors.from_error(error)["status"])


def error_page(request: Request, error: Exception) -> Response:
    if isinstance(error, Unauthenticated):
        here = f"{request.url.path}?{request.url.query}".removesuffix("?")
        if request.method == "GET":
            return go_to("/sign-in", **{"next": here} if here != "/" else {})
        return go_to("/sign-in", ended=1)
    if isinstance(error, RequestValidationError):
        error = NO_SUCH_PAGE
    if isinstance(error, OnceboxError):
        message, status = str(error), status_of(error)
    elif sqlstate(error) == _TIMED_OUT:
        message, status = "That took too long. Narrow it down, by kind or by time.", 503
    else:
        log_outage("serve", error)
        message, status = f"{cause_of(error)} Check where things stand, then try again.", 503
    return render(request, "error", {"message": message, "status": status}, status)


async def _keeping_the_form(request: Request) -> Response:
    """The session ended while a form was open. What was typed waits in the page for the sign-in."""
    form = {name: value for name, value in (await read_form(request)).items() if name != "proof"}
    kept = {"to": f"{request.url.path}?{request.url.query}".removesuffix("?"), "form": form}
    error = "Your session had ended, so nothing was changed. Sign in again, and what you typed comes back."
    return sign_in_page(request, "/", error, 403, dumps(kept))


def own_path(given: str) -> str:
    """Where to go after signing in: never to another site."""
    return given if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", given) else "/"


def sign_in_page(
    request: Request, next: str, error: str | None, status: int = 200, kept: str = ""
) -> Response:
    secret = cookies.read(request) or cookies.fresh()
    context = {
        "next": own_path(next),
        "error": error,
        "kept": quote(kept),
        "proof": cookies.proof(secret),
        "has_oidc": bool(request.app.state.settings.oidc_issuer),
    }
    response = render(request, "sign_in", context, status)
    if not cookies.read(request):
        cookies.write(request, response, secret)
    return response


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_error_page(request: Request) -> Response:
            try:
                try:
                    return await handle(request)
                except Unauthenticated:
                    if request.method != "POST" or not cookies.is_from_our_page(request):
                        raise
                    return await _keeping_the_form(request)
            except (OnceboxError, RequestValidationError, *DATABASE_ERRORS) as error:
                return error_page(request, error)

        return with_error_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
