"""`/debug/pprof/…`, as `go tool pprof` and the scrapers of Go's net/http/pprof expect it."""

import io
import threading
import time

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound, ServiceUnavailable, TooManyRequests

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.common.collectors import option_for
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.parameters import nanoseconds, selection_of
from ebpfprof.output.formats.pprof import compress
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server.routes.export import download
from ebpfprof.server.scrapes import Scrapes
from ebpfprof.server.state import ServerState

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


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("pprof", __name__)
    waiting = threading.Semaphore(MOST_WAITING)
    scrapes = Scrapes()

    @routes.after_request
    def show_errors_in_go_tool_pprof(response: Response) -> Response:
        response.headers["X-Go-Pprof"] = "1"
        return response

    @routes.get("/debug/pprof/<any(profile, heap, allocs):path>")
    @routes.get("/debug/pprof/<any(block, mutex):path>")
    def profile(path: str) -> Response:
        length = nanoseconds(request.args, "seconds") or None
        if length and length > LONGEST_NS:
            raise UserError("That is more than an hour.", "For the past, use /export/pprof.")
        with state.reading() as recording:
            parameters = {**request.args.to_dict(), "profile": PROFILES_BY_PATH[path]}
            selection = selection_of(recording, parameters)
            now, finished = recording.duration_ns, recording.finished
            _require_collected(recording.latest_run(), selection.profile)
        if finished and length:
            selection = selection._replace(start_ns=max(now - length, 0), end_ns=None)
        elif not finished and not selection.kind.level and (length or path == "profile"):
            if not waiting.acquire(blocking=False):
                raise TooManyRequests(f"{MOST_WAITING} profiles are being taken already.")
            try:
                end = _wait_until(state, now + (length or DEFAULT_NS))
            finally:
                waiting.release()
            selection = selection._replace(start_ns=now, end_ns=end)
        with state.reading() as recording:
            # A scraper takes differences of `allocs`, so retention must not lower it.
            run, out = recording.latest_run(), io.BytesIO()
            if path in ("heap", "allocs"):
                _require_probed_heap(run, selection)
            snapshot = selection.kind.level or (path != "profile" and not length)
            compress(scrapes.encode(run, selection, request.user_agent.string, snapshot), out)
            return download(out.getvalue(), run, selection, "pprof")

    return routes


def _require_collected(run: Recording, profile: str) -> None:
    option = option_for(profile)
    if option and run.recorded_ns and not run.recorded_in(Selection(profile)):
        raise NotFound(
            f"The profile {profile} is not being collected. "
            f"Record with {option}, or turn on a process's switch in the daemon."
        )


def _require_probed_heap(run: Recording, selection: Selection) -> None:
    """An empty profile would say that the program has no heap."""
    if len(query.totals(run, selection).weights):
        return
    if selection.kind.level or not Heap(run, selection.pids).summaries:
        raise NotFound(
            f"The profile {selection.profile} has nothing: the heap probes are off, or have seen "
            f"no {'live block' if selection.kind.level else 'call'} of malloc. "
            "For a garbage-collected heap, use /export/pprof?profile=managed_space."
        )


def _wait_until(state: ServerState, end_ns: int) -> int:
    """Waits for the recording to reach a time or to end, and returns how far it got."""
    reached, advanced_at = -1, time.monotonic()
    gone = request.environ["waitress.client_disconnected"]
    while True:
        with state.reading() as recording:
            if recording.duration_ns >= end_ns or recording.finished or state.stopping.is_set():
                return min(recording.duration_ns, end_ns)
            if recording.duration_ns != reached:
                reached, advanced_at = recording.duration_ns, time.monotonic()
        if gone() or time.monotonic() - advanced_at > STALLED_S:
            raise ServiceUnavailable("Nothing is writing this recording. Use /export/pprof.")
        state.stopping.wait(POLL_S)
