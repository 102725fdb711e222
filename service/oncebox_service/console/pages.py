"""What every page shares: who is looking, the frame around it, its headers and its errors."""

import hmac
import re
import secrets
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape
from msgspec import Struct

from oncebox.errors import Forbidden, InvalidInput, NotFound, OnceboxError, Unauthenticated
from oncebox.shared import problems, transactions
from oncebox.shared.database import DATABASE_ERRORS, cause_of, sqlstate
from oncebox.shared.jsontext import dumps
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import access, catalog, failover, observations, stats
from oncebox_core.access import RIGHTS, Caller
from oncebox_core.effects import search
from oncebox_core.effects.causes import CAUSES
from oncebox_core.effects.search import Filter
from oncebox_dispatcher.telemetry import log_outage
from oncebox_service import presenting, terminal
from oncebox_service.api.requests import admit, backend_for_signing_in, backend_of, limited_body
from oncebox_service.console import forms
from oncebox_service.presenting import troubles
from oncebox_service.settings import Settings

PageValues = dict[str, Any]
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


class Visit(Struct, frozen=True):
    request: Request
    caller: Caller

    def go_to(self, path: str, **query: object) -> Response:
        """Redirect to a page, keeping the chosen tenant."""
        tenant = self.request.state.tenant
        return go_to(path, **{"tenant": tenant} | query if tenant else query)

    async def page(
        self, name: str, read: Callable[[Transaction], PageValues], status: int = 200
    ) -> Response:
        def with_frame(tx: Transaction) -> PageValues:
            transactions.limit_statements(tx, 15)
            waiting = {
                state: search.count(tx, Filter(self.caller.kinds, (state,)), MOST_COUNTED)
                for state in (State.AWAITING_APPROVAL, State.IN_DOUBT)
            }
            frame = {
                "has_tenants": catalog.any_per_tenant(tx),
                "has_observed": observations.is_any_observed(tx),
                "is_rewound": failover.is_rewound(tx),
                "shown": f"{stats.epoch_now(tx):.6f}",
            }
            return {"waiting": waiting, **frame, **read(tx)}

        return render_page(
            self.request, name, await backend_of(self.request).run(with_frame), status
        )


async def _visit(request: Request) -> Visit:
    digest = access.digest_of(session_cookie(request))
    caller = await backend_for_signing_in(request).run(access.caller_of_session, digest)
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
        if not hasattr(request.state, "form_body"):  # It is read again if the form must be kept.
            request.state.form_body = await limited_body(request)
        text = request.state.form_body.decode()
        form = dict(parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=1000))
    except ValueError as error:
        if isinstance(error, OnceboxError):
            raise
        raise InvalidInput("The form could not be read. Reload the page and try again.") from None
    return {name: value.replace("\r\n", "\n") for name, value in form.items()}


def shown_at(form: dict[str, str]) -> float | None:
    """When the form's page was shown, by the database's clock."""
    found = re.fullmatch(r"[0-9]{1,12}\.[0-9]{1,9}", form.get("shown", ""))
    return float(found[0]) if found else None


class _OfAnotherSession(Exception):
    """The form's page was opened before its reader signed in again, in another tab."""


async def _form(request: Request) -> dict[str, str]:
    form = await read_form(request)
    is_signed_in = getattr(request.state, "caller", None) is not None
    if (
        is_signed_in
        and is_from_our_page(request)
        and not _is_proven(request, form.get("proof", ""))
    ):
        raise _OfAnotherSession
    require_own_form(request, form.get("proof", ""))
    return form


SignedIn = Annotated[Visit, Depends(_visit)]
Form = Annotated[dict[str, str], Depends(_form)]


def render_page(request: Request, name: str, context: PageValues, status: int = 200) -> Response:
    frame: PageValues = {
        "me": getattr(request.state, "caller", None),
        "tenant": getattr(request.state, "tenant", None),
        "has_tenants": False,
        "has_observed": False,
        "is_rewound": False,
        "path": request.url.path,
        "root": request.app.state.settings.root,
        "filters": [
            each
            for each in request.query_params.multi_items()
            if each[0] not in ("tenant", "cursor", "page", "did")
        ],
        "proof": proof(session_cookie(request)),
        "shown": f"{time.time():.6f}",
        "is_link": _is_link(request),
        "waiting": {},
        "error": None,
    }
    return HTMLResponse(
        templates.get_template(f"{name}.html").render(frame | context),
        status,
        _headers_for(request),
    )


def _is_link(request: Request) -> bool:
    return request.url.path.startswith("/approve/")


def _headers_for(request: Request) -> dict[str, str]:
    """The page's security headers. An approver's link is a secret, so it must not leak as a referrer."""
    return HEADERS | ({"Referrer-Policy": "no-referrer"} if _is_link(request) else {})


def go_to(path: str, **query: object) -> Response:
    path, mark, place = path.partition("#")
    return RedirectResponse(
        (f"{path}?{urlencode(query)}" if query else path) + mark + place, 303, HEADERS
    )


def status_of(error: OnceboxError) -> int:
    return int(problems.from_error(error)["status"])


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
    return render_page(request, "error", {"message": message, "status": status}, status)


class KeptForm(Struct):
    to: str
    form: dict[str, str]


def offer_again(request: Request, kept: KeptForm, secret: str) -> Response:
    """A form that was kept is shown once more, and is sent only if the person says so."""
    context = {"to": own_path(kept.to), "form": kept.form, "proof": proof(secret), "me": None}
    return render_page(request, "again", context)


async def _kept(request: Request) -> KeptForm:
    form = {name: value for name, value in (await read_form(request)).items() if name != "proof"}
    return KeptForm(f"{request.url.path}?{request.url.query}".removesuffix("?"), form)


async def _keeping_the_form(request: Request) -> Response:
    """The session ended while a form was open. What was typed waits in the page for the sign-in."""
    kept = await _kept(request)
    error = "Your session had ended, so nothing was changed. Sign in again, and what you typed comes back."
    return sign_in_page(request, "/", error, 403, dumps(kept))


def own_path(given: str) -> str:
    """Where to go after signing in: never to another site."""
    return given if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", given) else "/"


def sign_in_page(
    request: Request, next: str, error: str | None, status: int = 200, kept: str = ""
) -> Response:
    secret = session_cookie(request) or new_secret()
    context = {
        "next": own_path(next),
        "error": error,
        "kept": quote(kept),
        "proof": proof(secret),
        "has_oidc": bool(request.app.state.settings.oidc_issuer),
    }
    response = render_page(request, "sign_in", context, status)
    if not session_cookie(request):
        set_session_cookie(request, response, secret)
    return response


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_error_page(request: Request) -> Response:
            try:
                try:
                    return await handle(request)
                except _OfAnotherSession:
                    return offer_again(request, await _kept(request), session_cookie(request))
                except Unauthenticated:
                    if request.method != "POST" or not is_from_our_page(request):
                        raise
                    return await _keeping_the_form(request)
            except (OnceboxError, RequestValidationError, *DATABASE_ERRORS) as error:
                return error_page(request, error)

        return with_error_page


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


MOST_COUNTED = 1000
_EFFECT = re.compile(r"\b[Ee]ffect ([0-9]{1,18})\b")


def age(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if abs(seconds) >= (length if unit == "minute" else 2 * length):
            return terminal.counted(int(abs(seconds) // length), unit)
    return "under a minute"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return (
        f"in {age(seconds)}"
        if seconds < -60
        else "just now"
        if seconds < 60
        else f"{age(seconds)} ago"
    )


@pass_context
def linked(context: Context, reason: str) -> Markup:
    """A reason in plain words, with each effect that it names as a link."""
    text = str(escape(forms.visible(forms.in_plain_words(reason))))
    if context["is_link"]:  # Its reader cannot open an effect, and so has no use for its number.
        own = context["effect"].id if context.get("effect") else None
        return Markup(_EFFECT.sub(lambda found: _without_number(found, own), text))
    link = rf'<a href="{escape(context["root"])}/effects/\1">\g<0></a>'
    return Markup(_EFFECT.sub(link, text))


def _without_number(found: re.Match[str], own: int | None) -> str:
    words = "this request" if own in (None, int(found[1])) else "an earlier request"
    return words.capitalize() if found[0].startswith("E") else words


@pass_context
def url(context: Context, path: str, **query: Any) -> str:
    """A link's address. It keeps the chosen tenant, unless it names its own."""
    given = {
        name: value for name, value in ({"tenant": context.get("tenant")} | query).items() if value
    }
    return str(context["root"]) + (f"{path}?{urlencode(given, doseq=True)}" if given else path)


def _shown(value: Any) -> Any:
    return (
        forms.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


templates = Environment(
    loader=PackageLoader("oncebox_service.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {
    "url": url,
    "counted": terminal.counted,
    "states": list(State),
    "causes": CAUSES,
}
templates.tests["chosen"] = lambda name: name.startswith("effects")
templates.filters |= {
    "age": age,
    "ago": ago,
    "amount": lambda number: terminal.amount(float(number)),
    "capped": lambda count: f"{MOST_COUNTED:,}+" if count >= MOST_COUNTED else f"{count:,}",
    "fields": forms.describe,
    "input_label": forms.label_of_input,
    "in_plain_words": forms.in_plain_words,
    "label": forms.label,
    "linked": linked,
    "summary": forms.summary,
    "tell": partial(presenting.tell, with_values=False),
    "tell_stop": presenting.tell_stop,
    "troubles": troubles,
    "by_cause": stats.by_cause,
    "utc": lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    "words": forms.as_words,
    "who": forms.who,
}

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LEFT = "_left"
_LONGEST_SECONDS = 400 * 86400  # Browsers keep no cookie longer.


def is_secure(request: Request) -> bool:
    """Plain HTTP is for this machine alone, unless the public URL says otherwise."""
    settings: Settings = request.app.state.settings
    if request.url.scheme == "http" and request.url.hostname in _LOOPBACK:
        return request.headers.get("x-forwarded-proto") == "https"
    return not (settings.public_url and settings.public_url.scheme == "http")


def _name(request: Request) -> str:
    """The cookie's name. `__Host-` stops other hosts from setting it but forbids a path, so that goes here."""
    path = re.sub(r"[^\w-]", ".", request.app.state.settings.root)
    return ("__Host-oncebox" if is_secure(request) else "oncebox") + path


def session_cookie(request: Request) -> str:
    return request.cookies.get(_name(request), "")


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def set_session_cookie(
    request: Request, response: Response, secret: str, seconds: float | None = None
) -> None:
    lasts = None if seconds is None else int(seconds)
    response.set_cookie(_name(request), secret, lasts, secure=is_secure(request), httponly=True)


def someone_left(request: Request) -> bool:
    """Whether the person whom the identity provider last saw at this browser may have gone."""
    return _name(request) + _LEFT in request.cookies


def note_leaving(request: Request, response: Response, has_left: bool = True) -> None:
    name, lasts = _name(request) + _LEFT, _LONGEST_SECONDS if has_left else 0
    response.set_cookie(name, "1", lasts, secure=is_secure(request), httponly=True)


def proof(secret: str) -> str:
    return hmac.digest(secret.encode(errors="replace"), b"form", "sha256").hex()


def is_from_our_page(request: Request) -> bool:
    return request.headers.get("sec-fetch-site") == "same-origin"


def _is_proven(request: Request, given: str) -> bool:
    expected = proof(session_cookie(request))
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def require_own_form(request: Request, given: str) -> None:
    """Refuse a form from another site. Other ports of this host share cookies, so the origin is checked too."""
    if not session_cookie(request):
        raise Forbidden(
            "Your browser sent no cookie. Allow cookies, reload the page and try again. "
            "Except on localhost, the console needs HTTPS."
        )
    is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (is_ours and _is_proven(request, given)):
        raise Forbidden(
            "This form is out of date, or from another site. Reload the page and try again."
        )
