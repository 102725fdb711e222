"""The console: pages for the people who approve effects, and for those on call. It has no scripts."""

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from oncebox_service.api.responses import problem_response
from oncebox_service.console import bulk, effect, listings, oidc, overview, signing_in, tenants
from oncebox_service.console.pages import NO_SUCH_PAGE, error_page
from oncebox_service.runtime.settings import Settings


def add_console(app: FastAPI, settings: Settings) -> None:
    settings.require_whole_oidc()
    app.state.settings = settings
    for module in (overview, listings, effect, bulk, tenants, signing_in):
        app.include_router(module.router)
    if settings.oidc_issuer:
        oidc.add_oidc(app, settings)
    app.add_exception_handler(404, _not_found)
    app.mount("/static", StaticFiles(packages=[(__name__, "static")]))


async def _not_found(request: Request, error: Exception) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        return error_page(request, NO_SUCH_PAGE)
    return problem_response(request, error)
