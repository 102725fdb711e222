"""Read a request and its caller, and write a response or a problem."""

import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from datetime import tzinfo
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from oncebox.errors import InvalidInput, OnceboxError, TooLarge, Unauthenticated, Unavailable
from oncebox.shared import problems
from oncebox.shared.database import DATABASE_ERRORS, cause_of
from oncebox.shared.jsontext import encode, parse_input
from oncebox.shared.limits import checked_event_key, found
from oncebox.shared.transactions import Transaction
from oncebox_core import access
from oncebox_core.access import Caller, Role
from oncebox_core.effects.search import Filter
from oncebox_dispatcher.telemetry import log_outage
from oncebox_service import downloads
from oncebox_service.backend import Backend

P = ParamSpec("P")
Model = TypeVar("Model", bound=BaseModel)
MAX_BODY_KIB = 2048
MAX_WAIT_SECONDS = 60
TENANT_HEADER = "X-Oncebox-Tenant"
_RUN_HEADERS = {
    "id": "X-Agent-Run",
    "step": "X-Agent-Step",
    "conversation": "X-Agent-Conversation",
    "execution": "X-Agent-Execution",
    "agent": "X-Agent-Name",
    "call_id": "X-Agent-Call-Id",
}
# An expression that found nothing would make all conversations one, and all executions or calls.
_IDENTITIES = ("conversation", "execution", "agent", "call_id")
_NEVER_EMPTY = ("execution", "call_id")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def backend_of(request: Request) -> Backend:
    """The backend, limited to the request's tenants. It is set once the caller is known."""
    backend: Backend = request.state.backend
    return backend


def backend_for_signing_in(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


def admit(request: Request, caller: Caller, tenant: str | None, verb: str | None = None) -> Caller:
    """Every route, page and tool passes through this before it can reach an effect."""
    tenants = caller.tenants_for(tenant, verb)
    request.state.caller, request.state.tenant = caller, tenant
    request.state.backend = backend_for_signing_in(request).scoped_to(tenants)
    return caller


def named_tenant(request: Request, *others: str) -> str | None:
    """The tenant that the request's header, path or query names. `others` are named by a command's flags."""
    named = {
        header(request, TENANT_HEADER),
        request.path_params.get("tenant"),
        *request.query_params.getlist("tenant"),
        *others,
    } - {None}
    if len(named) > 1:
        raise InvalidInput("This request names two different tenants. Name one.")
    return named.pop() if named else None


async def authenticate(request: Request) -> Caller:
    return admit(request, await bearer(request), named_tenant(request))


async def bearer(request: Request) -> Caller:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated(
            "Send the header `Authorization: Bearer TOKEN`. `oncebox token create` makes a token."
        )
    return await backend_for_signing_in(request).authenticate(access.digest_of(token.strip()))


async def _agent(request: Request) -> Caller:
    caller = await authenticate(request)
    caller.require(Role.AGENT)
    return caller


async def _decider(request: Request) -> Caller:
    """A caller who has the role for this route. The route's name says which operation it is."""
    caller = await authenticate(request)
    caller.require_right(request.scope["route"].name)
    return caller


async def _approver(request: Request) -> Caller:
    caller = await authenticate(request)
    if Role.DELEGATE not in caller.roles:
        caller.require(Role.APPROVER)
    return caller


async def _viewer(request: Request) -> Caller:
    caller = await authenticate(request)
    caller.require_overview()
    return caller


Viewer = Annotated[Caller, Depends(_viewer)]
Approver = Annotated[Caller, Depends(_approver)]
Reader = Annotated[Caller, Depends(authenticate)]
Agent = Annotated[Caller, Depends(_agent)]
Decider = Annotated[Caller, Depends(_decider)]


def header(request: Request, name: str) -> str | None:
    values = set(request.headers.getlist(name))
    if len(values) > 1:
        raise InvalidInput(
            f"The {name} header is there twice. Send it once.", {name: "is repeated"}
        )
    try:
        return values.pop().encode("latin-1").decode() if values else None
    except UnicodeError:
        raise InvalidInput(f"Send the {name} header as UTF-8.", {name: "is not UTF-8"}) from None


def idempotency_key(request: Request) -> str | None:
    """The key may be quoted, as the IETF draft has it, or bare, as Stripe has it."""
    key = header(request, "Idempotency-Key")
    if key is None:
        return None
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\["\\])*)"', key):
        key = re.sub(r"\\(.)", r"\1", quoted[1])
    return checked_event_key(key)


def json_header(request: Request, name: str) -> dict[str, Any]:
    value = parse_input(header(request, name) or "{}", f"{name} header")
    if not isinstance(value, dict):
        raise InvalidInput(f"The {name} header must be a JSON object.", {name: "is not an object"})
    return value


def run_claims(request: Request) -> dict[str, Any] | None:
    run = json_header(request, "X-Agent-Claims")
    for field, name in _RUN_HEADERS.items():
        if (value := header(request, name)) or (value == "" and field in _NEVER_EMPTY):
            run[field] = found(name, value) if field in _IDENTITIES else value
    if _TRACEPARENT.fullmatch(traceparent := request.headers.get("traceparent", "")):
        run.setdefault("traceparent", traceparent)
    return run or None


def within_kinds(
    run: dict[str, Any] | None, kinds: Collection[str] | None
) -> dict[str, Any] | None:
    """A stopped call is told of effects of its run's `kinds`, so a token's limit must narrow those."""
    if run is None or kinds is None or run.get("execution") is None:
        return run
    asked = kinds if run.get("kinds") is None else run["kinds"]
    if not isinstance(asked, list | tuple):
        raise InvalidInput("run.kinds must be a list of names.")
    return run | {"kinds": [name for name in kinds if name in asked]}


def preferred_wait(request: Request, default: float | None = 0) -> float | None:
    preferences = ",".join(request.headers.getlist("prefer"))
    asked = re.search(r'(?:^|[,;])\s*wait\s*=\s*"?([0-9]{1,9})', preferences, re.IGNORECASE)
    return min(int(asked[1]), MAX_WAIT_SECONDS) if asked else default


async def limited_body(request: Request, limit_kib: int = MAX_BODY_KIB) -> bytes:
    """Stops reading as soon as the body is past its limit."""
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    if declared <= limit_kib * 1024:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit_kib * 1024:
                break
    if max(declared, len(body)) > limit_kib * 1024:
        raise TooLarge(f"The request's body is larger than {limit_kib} KiB. Send less at a time.")
    return bytes(body)


async def json_body(request: Request, what: str, when_empty: bytes = b"") -> Any:
    return parse_input(await limited_body(request) or when_empty, what)


async def model_body(request: Request, model: type[Model]) -> Model:
    try:
        return model.model_validate(await json_body(request, "body", when_empty=b"{}"))
    except ValidationError as error:
        raise invalid_request(error.errors()) from None


def invalid_request(details: Any) -> InvalidInput:
    faults = {".".join(map(str, d["loc"]))[:80] or "body": d["msg"] for d in details[:10]}
    listed = "; ".join(f"{field}: {fault}" for field, fault in faults.items())
    return InvalidInput(f"Correct the request and send it again. {listed}.", faults)


_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}


def json_response(content: Any, status: int = 200, **headers: str) -> Response:
    return Response(encode(content), status, headers, "application/json")


def problem_response(_: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        problem = problems.plain(error.status_code, f"{error.detail}. /docs lists the routes.")
        headers = dict(error.headers or {})
    elif isinstance(error, ClientDisconnect):
        problem = problems.plain(400, "The request was cut off. Send it again.")
    elif isinstance(error, RequestValidationError):
        problem = problems.from_error(invalid_request(error.errors()))
    elif isinstance(error, OnceboxError):
        if isinstance(error, Unavailable) and error.__cause__:
            log_outage("serve", error.__cause__)
        problem = problems.from_error(error)
    else:
        log_outage("serve", error)
        problem = problems.from_error(
            Unavailable(f"{cause_of(error)} Repeat the request under the same key.")
        )
    status = problem["status"]
    return Response(
        encode(problem), status, headers | _HEADERS.get(status, {}), problems.MEDIA_TYPE
    )


def answer_errors_with_problems(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return problem_response(request, error)

    known = (HTTPException, ClientDisconnect, RequestValidationError, OnceboxError)
    for error_type in (*known, *DATABASE_ERRORS):
        app.add_exception_handler(error_type, handle)


async def csv_response(
    backend: Backend, wanted: Filter, zone: tzinfo | None, headers: Mapping[str, str] = {}
) -> Response:
    """The columns are found before the answer begins, so that a bad filter still gets its error."""
    download = await backend.run(downloads.begin, wanted, zone)

    async def parts() -> AsyncIterator[str]:
        part = download.heading
        while part.last_id is not None:
            yield part.text
            part = await backend.run(download.part_after, part.last_id)

    saved_as = {"Content-Disposition": 'attachment; filename="effects.csv"'}
    return StreamingResponse(parts(), headers={**headers, **saved_as}, media_type="text/csv")


async def answer(
    request: Request,
    work: Callable[Concatenate[Transaction, P], object],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Response:
    """Run it in a transaction within the request's tenants, and answer with what it returns."""
    return json_response(await backend_of(request).run(work, *args, **kwargs))
