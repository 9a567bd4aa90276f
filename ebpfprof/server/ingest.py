"""The client of Pyroscope's `/ingest`."""

import base64
import contextlib
import http.client
import json
import re
import ssl
from enum import Enum, auto
from functools import partial
from urllib.parse import unquote, urlencode, urlsplit

from ebpfprof import __version__
from ebpfprof.common.units import SECOND
from ebpfprof.output.formats.pprof import ProfileHeader
from ebpfprof.server.settings import PushSettings

TIMEOUT_S = 10
_MOST_REPLY_BYTES = 8192
_LONGEST_REASON = 500
# From Pyroscope's pkg/validation and pkg/pprof.
_TOO_LARGE = re.compile(r"exceeds the (size|samples count) limit|size exceeds")


class PushResult(Enum):
    ACCEPTED = auto()
    REFUSED = auto()
    TOO_LARGE = auto()
    RETRY = auto()


class IngestClient:
    """Redirects and proxies are not followed: profiles go to the given URL alone."""

    def __init__(self, settings: PushSettings) -> None:
        url = urlsplit(settings.url)
        self.host = url.hostname or ""
        self._path = f"{url.path.rstrip('/').removesuffix('/ingest')}/ingest"
        self._connect = partial(http.client.HTTPConnection, self.host, url.port)
        if url.scheme == "https":
            tls = ssl.create_default_context()
            self._connect = partial(http.client.HTTPSConnection, self.host, url.port, context=tls)
        self._headers = {
            "Content-Type": "application/octet-stream",
            "User-Agent": f"ebpfprof/{__version__}",
        }
        if url.username is not None:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        if settings.tenant:
            self._headers["X-Scope-OrgID"] = settings.tenant

    def post(self, profile: bytes, header: ProfileHeader, hostname: str) -> tuple[PushResult, str]:
        """Returns the result, and a description of the failure if there was one."""
        hostname = re.sub(r"[^\w.-]", "_", hostname, flags=re.ASCII) or "unknown"
        query = {
            "name": f"ebpfprof{{hostname={hostname}}}",
            "from": header.unix_ns // SECOND,
            "until": -(-(header.unix_ns + header.duration_ns) // SECOND),
            "format": "pprof",
            "spyName": "ebpfprof",
        }
        target = f"{self._path}?{urlencode(query)}"
        try:
            with contextlib.closing(self._connect(timeout=TIMEOUT_S)) as connection:
                connection.request("POST", target, profile, self._headers)
                reply = connection.getresponse()
                if 200 <= reply.status < 300:
                    return PushResult.ACCEPTED, ""
                reason = _reason(reply.read(_MOST_REPLY_BYTES))
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
            return PushResult.RETRY, problem
        detail = f" ({reason[:_LONGEST_REASON]})" if reason else ""
        return _classify(reply.status, reason), f"HTTP status {reply.status}{detail}"


def _reason(body: bytes) -> str:
    """Pyroscope answers in JSON, and a proxy before it in text or HTML."""
    try:
        text = str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        text = re.sub(r"<[^<>]*>", " ", body.decode(errors="replace"))
    return " ".join(text.split())


def _classify(status: int, reason: str) -> PushResult:
    """Only an invalid profile is not retried: a wrong password, tenant or path can be fixed."""
    if status == 413 or (status in (400, 422) and _TOO_LARGE.search(reason)):
        return PushResult.TOO_LARGE
    # Pyroscope answers 422 for an unavailable ingester, too. The cause is in the message.
    if status == 400 or (status == 422 and "invalid_argument" in reason):
        return PushResult.REFUSED
    return PushResult.RETRY
