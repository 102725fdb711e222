"""The console: pages for the people who approve effects, and for those on call. It has no scripts."""

import re
from urllib.parse import unquote

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oncebox_service.api.requests import problem_response
from oncebox_service.console import decisions, effect, listings, overview, signing_in
from oncebox_service.console.pages import NO_SUCH_PAGE, error_page, go_to
from oncebox_service.settings import Settings


def add_console(app: FastAPI, settings: Settings) -> None:
    settings.require_whole_oidc()
    app.state.settings = settings
    for pages in (overview, listings, effect, decisions, signing_in):
        app.include_router(pages.router)
    if settings.oidc_issuer:
        signing_in.add_oidc(app, settings)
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


class UnderPath:
    """Serves the app under a proxy's path. Only this class and the pages' links know of that path."""

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app, self._root = app, root
        self._decoded_root = unquote(root)  # The server has decoded a request's path.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_under_root(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                location = headers.get("location", "")
                if message["status"] == 307:
                    # The router drops a trailing slash in this way, and names our host in full.
                    location = re.sub(r"^https?://[^/]+", "", location)
                if location.startswith("/"):
                    headers["location"] = self._root + location
            await send(message)

        if scope["type"] == "http" and f"{scope['path']}/".startswith(f"{self._decoded_root}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._decoded_root) or "/"}
        await self._app(scope, receive, send_under_root)
