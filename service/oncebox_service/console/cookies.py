"""The browser's cookies, and the proof that a form came from one of our pages."""

import hmac
import re
import secrets

from fastapi import Request, Response

from oncebox.errors import Forbidden
from oncebox_service.runtime.settings import Settings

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
    """`__Host-` keeps other hosts from setting it, but forbids a path, so the name holds that."""
    path = re.sub(r"[^\w-]", ".", request.app.state.settings.root)
    return ("__Host-oncebox" if is_secure(request) else "oncebox") + path


def read(request: Request) -> str:
    return request.cookies.get(_name(request), "")


def fresh() -> str:
    return secrets.token_urlsafe(32)


def write(request: Request, response: Response, secret: str, seconds: float | None = None) -> None:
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


def require_own_form(request: Request, given: str) -> None:
    """Another port of this host shares its cookies, so the browser's word on the origin counts too."""
    if not (secret := read(request)):
        raise Forbidden(
            "Your browser sent no cookie. Allow cookies, reload the page and try again. "
            "Except on localhost, the console needs HTTPS."
        )
    is_ours = request.headers.get("sec-fetch-site", "same-origin") == "same-origin"
    if not (
        is_ours and hmac.compare_digest(given.encode(errors="replace"), proof(secret).encode())
    ):
        raise Forbidden(
            "This form is out of date, or from another site. Reload the page and try again."
        )
