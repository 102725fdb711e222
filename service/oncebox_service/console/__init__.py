"""The console: pages for the people who approve effects, and for those on call. It has no scripts."""

import re

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from oncebox_service.api.responses import problem_response
from oncebox_service.console import (
    bulk,
    by_link,
    effect,
    listings,
    oidc,
    overview,
    queues,
    signing_in,
    tenants,
)
from oncebox_service.console.mounting import UnderPath
from oncebox_service.console.pages import NO_SUCH_PAGE, error_page, go_to
from oncebox_service.runtime.settings import Settings


def add_console(app: FastAPI, settings: Settings) -> None:
    settings.require_whole_oidc()
    app.state.settings = settings
    for router in (overview.router, listings.router, effect.router, bulk.router, signing_in.router):
        app.include_router(router)
    if settings.oidc_issuer:
        oidc.add_oidc(app, settings)
    app.add_exception_handler(404, _not_found)
    app.add_exception_handler(405, _not_a_page)
    if settings.root:
        app.add_middleware(UnderPath, root=settings.root)
    app.mount("/static", StaticFiles(packages=[(__name__, "static")]))


async def _not_a_page(request: Request, error: Exception) -> Response:
    """A browser has reloaded the address to which a form was sent, so it gets that form's page."""
    if request.method != "GET" or "text/html" not in request.headers.get("accept", ""):
        return problem_response(request, error)
    page = re.match(r"/effects/[0-9]+|/tenants|/approve/[\w-]+", request.url.path)
    return go_to(page[0] if page else "/")


async def _not_found(request: Request, error: Exception) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        return error_page(request, NO_SUCH_PAGE)
    return problem_response(request, error)
