"""`/debug/pprof/…`, as `go tool pprof` and the scrapers of Go's net/http/pprof expect it."""

import threading
import time

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound, ServiceUnavailable, TooManyRequests

from ebpfprof import formats
from ebpfprof.dashboard.parameters import nanoseconds, selection_of
from ebpfprof.errors import UserError
from ebpfprof.recording.schema import SECOND
from ebpfprof.server.routes.export import download
from ebpfprof.server.site import Site

DEFAULT_NS = 30 * SECOND
LONGEST_NS = 3600 * SECOND
MOST_WAITING = 4
"""Half of the server's threads: the rest stay free for the dashboard and /metrics."""
STALLED_S = 10.0
POLL_S = 0.25

PROFILES_BY_PATH = {
    "profile": "cpu",
    "heap": "inuse_space",
    "allocs": "alloc_space",
    "block": "offcpu",
    "mutex": "lock_wait",
}


def blueprint(site: Site) -> Blueprint:
    routes = Blueprint("pprof", __name__)
    waiting = threading.Semaphore(MOST_WAITING)

    @routes.get("/debug/pprof/<any(profile, heap, allocs):path>")
    @routes.get("/debug/pprof/<any(block, mutex):path>")
    def profile(path: str) -> Response:
        length = nanoseconds(request.args, "seconds") or None
        if length and length > LONGEST_NS:
            raise UserError("That is more than an hour.", "For the past, use /export/pprof.")
        with site.reading() as recording:
            parameters = {**request.args.to_dict(), "profile": PROFILES_BY_PATH[path]}
            selection = selection_of(recording, parameters)
            now, finished = recording.duration_ns, recording.finished
            if recording.run.profiles and selection.profile not in recording.run.profiles:
                raise NotFound(f"The profile {selection.profile} is not being collected.")
        if finished and length:
            selection = selection._replace(start_ns=max(now - length, 0), end_ns=None)
        elif not finished and not selection.kind.level and (length or path == "profile"):
            if not waiting.acquire(blocking=False):
                raise TooManyRequests(f"{MOST_WAITING} profiles are being taken already.")
            try:
                end = _wait_until(site, now + (length or DEFAULT_NS))
            finally:
                waiting.release()
            selection = selection._replace(start_ns=now, end_ns=end)
        with site.reading() as recording:
            # A scraper takes differences of `allocs`, so retention must not lower it.
            return download(recording.latest_run(), selection, formats.load("pprof"))

    return routes


def _wait_until(site: Site, end_ns: int) -> int:
    """Wait for the recording to reach a time, or its end, and say how far it got."""
    reached, advanced_at = -1, time.monotonic()
    gone = request.environ["waitress.client_disconnected"]
    while True:
        with site.reading() as recording:
            if recording.duration_ns >= end_ns or recording.finished or site.stopping.is_set():
                return min(recording.duration_ns, end_ns)
            if recording.duration_ns != reached:
                reached, advanced_at = recording.duration_ns, time.monotonic()
        if gone() or time.monotonic() - advanced_at > STALLED_S:
            raise ServiceUnavailable("Nothing is writing this recording. Use /export/pprof.")
        site.stopping.wait(POLL_S)
