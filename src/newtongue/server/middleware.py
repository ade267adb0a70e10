"""Authentication, origin checks, request limits and security headers."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from newtongue.errors import DataError

# The trailing slashes exclude static files such as `/api.js`, which the page loads before it has the token.
API_PREFIX = "/v1/"
PROTECTED_PREFIXES = (API_PREFIX, "/api/")
TRANSCRIPTION_PATH = "/v1/audio/transcriptions"
UPLOAD_PREFIXES = (TRANSCRIPTION_PATH, "/api/uploads/")
# A request whose body makes no progress for this long is ended.
RECEIVE_TIMEOUT_SECONDS = 30.0
# The limit for every request that is not an upload.
MAX_BODY_BYTES = 10 * 10**6
ORIGIN_PATTERN = re.compile(r"([a-z][a-z\d+.-]*)://([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?/?", re.ASCII)
DEFAULT_PORTS = {"http": "80", "https": "443"}
# OpenAI's clients send headers of their own. The token is not a cookie, so credentials are not allowed.
CORS_OPTIONS: dict[str, Any] = {
    "allow_methods": ("GET", "POST"),
    "allow_headers": ("*",),
    "expose_headers": ("retry-after",),
    "allow_private_network": True,
}
SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it. Wildcards and `null`, which any site can send, raise `DataError`."""
    if not (match := ORIGIN_PATTERN.fullmatch(origin.lower())):
        raise DataError(
            f"--allow-origin {origin!r} is not an origin; give a scheme, an ASCII host and an optional port, "
            "with no path or wildcard, as in http://localhost:5173"
        )
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" if port in (None, DEFAULT_PORTS.get(scheme)) else f"{scheme}://{host}:{port}"


def sign_path(token: str, path: str) -> str:
    """Return a signature that grants GET of `path` alone, for an audio element, which cannot send a header."""
    return hmac.new(token.encode(), path.encode(), "sha256").hexdigest()


def create_error_body(status_code: int, message: str) -> dict[str, Any]:
    """Return an error in the schema that OpenAI's clients parse."""
    error_type = {401: "authentication_error", 429: "rate_limit_error"}.get(status_code, "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": None, "code": None}}


def create_error_response(status_code: int, message: str) -> JSONResponse:
    headers = {429: {"retry-after": "2"}, 401: {"www-authenticate": "Bearer"}}.get(status_code)
    return JSONResponse(create_error_body(status_code, message), status_code, headers)


@dataclass
class AccessControlMiddleware:
    """Checks a request before its body is read, so that a rejection costs no memory or disk space.

    A transcription request is pending from the end of its body to its response, so a stalled upload holds no slot.
    `allowed_origins` are exempt from the origin check under `API_PREFIX`, and from no other check.
    """

    app: ASGIApp
    loopback_only: bool
    api_token: str | None
    page_token: str
    max_upload_bytes: int
    max_pending_uploads: int
    allowed_origins: Collection[str] = ()
    _pending_uploads: int = field(default=0, init=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if self._is_allowed_origin(scope):
            # A preflight request has no token, and is answered here. Errors get CORS headers too, to be readable.
            cors = CORSMiddleware(self._handle_request, self.allowed_origins, **CORS_OPTIONS)
            return await cors(scope, receive, send)
        return await self._handle_request(scope, receive, send)

    def _is_allowed_origin(self, scope: Scope) -> bool:
        return scope["path"].startswith(API_PREFIX) and Headers(scope=scope).get("origin") in self.allowed_origins

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_upload = scope["path"].startswith(UPLOAD_PREFIXES)
        is_queued = scope["path"].startswith(TRANSCRIPTION_PATH)
        max_bytes = self.max_upload_bytes if is_upload else MAX_BODY_BYTES
        size_error = HTTPException(413, f"the request is larger than the limit of {max_bytes / 10**6:g} MB")
        received_bytes, is_received, is_pending = 0, False, False

        async def receive_within_limit() -> Message:
            nonlocal received_bytes, is_received, is_pending
            if is_received:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), RECEIVE_TIMEOUT_SECONDS)
            except TimeoutError:
                raise HTTPException(408, f"no data arrived for {RECEIVE_TIMEOUT_SECONDS:g} seconds") from None
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise size_error
            is_received = not message.get("more_body")
            if is_received and is_queued:
                self._check_queue()
                self._pending_uploads, is_pending = self._pending_uploads + 1, True
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        try:
            self._check_access(scope, headers)
            if int(headers.get("content-length", 0)) > max_bytes:
                raise size_error
            if is_queued:
                self._check_queue()
        except HTTPException as error:
            return await create_error_response(error.status_code, error.detail)(scope, receive, send_with_headers)
        try:
            await self.app(scope, receive_within_limit, send_with_headers)
        finally:
            if is_pending:
                self._pending_uploads -= 1

    def _check_queue(self) -> None:
        if self._pending_uploads >= self.max_pending_uploads:
            raise HTTPException(429, "the upload queue is full; retry shortly")

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        """Raise `HTTPException` for a foreign host, a cross-origin request, or a missing or wrong token."""
        path, host = scope["path"], headers.get("host", "")
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
            origin = urlsplit(headers.get("origin", f"//{host}")).netloc
        except ValueError:
            raise HTTPException(400, "the Host or Origin header is malformed") from None
        # With DNS rebinding, another site resolves its hostname to this machine and passes the origin check.
        if self.loopback_only and not is_loopback(hostname):
            raise HTTPException(403, "the Host header must be localhost or a loopback address")
        is_protected = path.startswith(PROTECTED_PREFIXES)
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if (origin != host or (is_protected and is_cross_site)) and not self._is_allowed_origin(scope):
            raise HTTPException(403, f"cross-origin requests are not allowed, except to {API_PREFIX} by --allow-origin")
        client_token = headers.get("authorization", "").partition(" ")[2]
        token = self.page_token if path.startswith("/api/") else self.api_token
        if token and scope["method"] == "GET" and (signature := QueryParams(scope["query_string"]).get("signature")):
            client_token, token = signature, sign_path(token, path)
        if is_protected and token and not hmac.compare_digest(client_token.encode(), token.encode()):
            raise HTTPException(401, "send the server's token as a bearer token, which is the client's API key")
