"""Who may ask for what: the token, other sites, and --read-only."""

import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from fewvit import FewvitError
from fewvit.server.settings import Settings

READING = ("GET", "HEAD")
ANSWERING = ("/v1/predict", "/v1/detect")
OWN_REQUESTS = ("same-origin", "none")  # As browsers put it in Sec-Fetch-Site.

# They keep other sites from framing the page or showing a thumbnail, and the page from running or
# contacting anything but its own server.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def require_sound_tokens(settings: Settings) -> None:
    tokens = {"FEWVIT_TOKEN": settings.token, "FEWVIT_PREDICT_TOKEN": settings.predict_token}
    for name, token in tokens.items():
        if token and not re.fullmatch("[!-~]+", token):
            raise FewvitError(f"{name} may hold only ASCII letters, digits and symbols.")
    if settings.token and settings.token == settings.predict_token:
        raise FewvitError(f"{' and '.join(tokens)} are the same, so both could edit. Change one.")


def require_allowed(request: Request, settings: Settings) -> None:
    # Another site can point its own name at 127.0.0.1. With a token, that gains it nothing.
    if not settings.needs_token and not is_loopback(_host_name(request)):
        raise HTTPException(
            403, "Open this server as localhost. To use another name, start it with FEWVIT_TOKEN."
        )
    if _is_public(request):
        return
    if _is_from_another_site(request):
        raise HTTPException(
            403,
            "Pages of other sites may not use this server. If this is its own page, make the "
            "proxy pass the Host header on.",
        )
    if only_gets_answers(request, settings):
        if request.scope["path"] not in ANSWERING:
            raise HTTPException(403, "This token only gets answers. Use the server's main token.")
    elif settings.needs_token and not _has_token(request, settings.token):
        raise HTTPException(
            401,
            "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`.",
            {"WWW-Authenticate": "Bearer"},
        )
    if settings.read_only and is_edit(request):
        raise HTTPException(403, "This server is read-only. Edit through one that is not.")


def only_gets_answers(request: Request, settings: Settings) -> bool:
    return _has_token(request, settings.predict_token)


def is_edit(request: Request) -> bool:
    return request.method not in READING and request.scope["path"] not in ANSWERING


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _is_public(request: Request) -> bool:
    """These hold nothing of the index."""
    path = request.scope["path"]
    return request.method in READING and (path in ("/", "/healthz") or path.startswith("/static/"))


def _is_from_another_site(request: Request) -> bool:
    """A program sends neither header. A browser sends one, and lets no page choose it."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if origin and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
        return True
    return request.headers.get("sec-fetch-site", "none") not in OWN_REQUESTS


def _has_token(request: Request, token: str | None) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = token is not None and hmac.compare_digest(given.strip().encode(), token.encode())
    return is_right and scheme.lower() == "bearer"
