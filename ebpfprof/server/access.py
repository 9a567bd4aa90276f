"""Authorization and security headers, applied to every request whatever its route."""

import hmac
from urllib.parse import urlsplit

from flask import Flask, Response, request
from werkzeug.exceptions import Forbidden, Unauthorized, UnsupportedMediaType

from ebpfprof.output.dashboard.page import BASE_POLICY
from ebpfprof.server.peer import peer_uid
from ebpfprof.server.settings import Listener, ip_address

CONNECTION = "ebpfprof.connection"
"""The key of the request's socket in the WSGI environment."""
POLICY = f"{BASE_POLICY}; frame-ancestors 'none'"
HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AccessControl:
    def __init__(self, listener: Listener, owner_uid: int) -> None:
        self._uids = {0, owner_uid}
        self._token = listener.token
        self._loopback = listener.loopback
        self._host_names = {"localhost", listener.host.lower()}
        # Browsers send a host's cookies to all of its ports, which other users may own. So the
        # cookie opens only the dashboard's code, and the page sends the token itself for data.
        self._cookie_name = f"ebpfprof_page_{listener.port}"
        self._cookie = self._token and hmac.new(self._token.encode(), b"page", "sha256").hexdigest()

    def guard(self, app: Flask) -> None:
        app.before_request(self._admit)
        app.after_request(self._add_headers)

    def _admit(self) -> None:
        _refuse_other_origins()
        if self._has_token():
            return
        if request.path == "/metrics":
            # Beyond loopback, Prometheus reaches us by names that we cannot know.
            if self._loopback:
                self._check_host()
            return
        if peer_uid(request.environ[CONNECTION]) in self._uids:
            self._check_host()
        elif self._token:
            raise Unauthorized(
                "This profile needs its token: open /?token=TOKEN in a browser, "
                "or send the header Authorization: Bearer TOKEN."
            )
        else:
            raise Forbidden(
                "This profile is for root and the user who started ebpfprof. "
                "To let others in, start it with --token-file."
            )

    def _has_token(self) -> bool:
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _matches_secret(credentials.strip(), self._token):
            return True
        return request.blueprint == "page" and (
            self._signs_in()
            or _matches_secret(request.cookies.get(self._cookie_name, ""), self._cookie)
        )

    def _signs_in(self) -> bool:
        # A `+` of a pasted token arrives as a space.
        offered = request.args.get("token", "").replace(" ", "+")
        return request.path == "/" and _matches_secret(offered, self._token)

    def _check_host(self) -> None:
        """Stops DNS rebinding by refusing unknown names. Ports are ignored: tunnels change them."""
        try:
            name = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
            if name not in self._host_names:
                ip_address(name)
        except ValueError:
            if self._token:
                raise Unauthorized("Use localhost or an IP address, or send the token.") from None
            raise Forbidden("Unknown Host. Use localhost or an IP address.") from None

    def _add_headers(self, response: Response) -> Response:
        response.headers.update(HEADERS)
        response.headers.setdefault("Content-Security-Policy", POLICY)
        if "Sec-Fetch-Site" in request.headers:
            # Only for origins that the browser trusts; elsewhere it logs an error for this header.
            response.headers["Cross-Origin-Opener-Policy"] = "same-origin"
        if response.status_code == Unauthorized.code:
            response.headers["WWW-Authenticate"] = 'Bearer realm="ebpfprof"'
        if self._cookie and self._signs_in():
            response.set_cookie(self._cookie_name, self._cookie, httponly=True, samesite="Lax")
        return response


def _refuse_other_origins() -> None:
    """Stops cross-site requests, since the owner's browser always passes the uid check."""
    headers = request.headers
    reads = request.method in ("GET", "HEAD")
    follows_link = reads and request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
    origin = headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != headers.get("Host"):
        raise Forbidden("Pages of other origins may not use this server.")
    if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not follows_link:
        raise Forbidden("Pages of other origins may not use this server.")
    if not reads and (request.method != "POST" or request.mimetype != "application/json"):
        raise UnsupportedMediaType("Only a POST of application/json may change anything.")


def _matches_secret(offered: str, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(
        offered.encode(errors="replace"), secret.encode()
    )
