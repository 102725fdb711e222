"""Serve under the path of ONCEBOX_PUBLIC_URL, whether or not the proxy strips that path."""

import re
from urllib.parse import unquote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class UnderPath:
    """Routes and redirects are written without the path. Only this and the pages' links know of it."""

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
