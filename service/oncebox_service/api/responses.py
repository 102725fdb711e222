"""Write answers: JSON that keeps every digit, and problems."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from oncebox import _http_errors
from oncebox._jsontext import encode
from oncebox._postgres.database import DATABASE_ERRORS, cause_of
from oncebox.errors import OnceboxError, Unavailable
from oncebox_core.store.effects.search import Filter
from oncebox_dispatcher.telemetry.logs import log_outage
from oncebox_service.api.requests import invalid_request
from oncebox_service.presenting import spreadsheet
from oncebox_service.runtime.backend import Backend

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}


def json_response(content: Any, status: int = 200, **headers: str) -> Response:
    return Response(encode(content), status, headers, "application/json")


def problem_response(_: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        problem = _http_errors.plain(error.status_code, f"{error.detail}. /docs lists the routes.")
        headers = dict(error.headers or {})
    elif isinstance(error, ClientDisconnect):
        problem = _http_errors.plain(400, "The request was cut off. Send it again.")
    elif isinstance(error, RequestValidationError):
        problem = _http_errors.from_error(invalid_request(error.errors()))
    elif isinstance(error, OnceboxError):
        if isinstance(error, Unavailable) and error.__cause__:
            log_outage("serve", error.__cause__)
        problem = _http_errors.from_error(error)
    else:
        log_outage("serve", error)
        problem = _http_errors.from_error(
            Unavailable(f"{cause_of(error)} Repeat the request under the same key.")
        )
    status = problem["status"]
    return Response(
        encode(problem), status, headers | _HEADERS.get(status, {}), _http_errors.MEDIA_TYPE
    )


def answer_errors_with_problems(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return problem_response(request, error)

    known = (HTTPException, ClientDisconnect, RequestValidationError, OnceboxError)
    for error_type in (*known, *DATABASE_ERRORS):
        app.add_exception_handler(error_type, handle)


async def csv_response(
    backend: Backend, wanted: Filter, headers: Mapping[str, str] = {}
) -> Response:
    """The first part is read before the answer begins, so that a bad filter still gets its error."""
    first = await backend.run(spreadsheet.next_part, wanted, 0)

    async def parts() -> AsyncIterator[str]:
        part = first
        yield spreadsheet.HEADING + part.text
        while part.last_id is not None:
            part = await backend.run(spreadsheet.next_part, wanted, part.last_id)
            yield part.text

    saved_as = {"Content-Disposition": 'attachment; filename="effects.csv"'}
    return StreamingResponse(parts(), headers={**headers, **saved_as}, media_type="text/csv")
