"""`/api/diff`: the selection (B) against the range `a_from` to `a_to`, or the baseline (A)."""

from collections.abc import Iterator
from contextlib import contextmanager

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from ebpfprof.analysis.diff import Side
from ebpfprof.output.dashboard.comparison import comparison
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds, number, selection_of
from ebpfprof.server.routes.api import reply
from ebpfprof.server.state import ServerState


@contextmanager
def sides(state: ServerState, parameters: Parameters) -> Iterator[tuple[Side, Side]]:
    start, end = nanoseconds(parameters, "a_from"), nanoseconds(parameters, "a_to")
    against_baseline = start is None and end is None
    if against_baseline and not state.has_baseline:
        raise NotFound("There is no baseline. Give one to `ebpfprof serve --baseline`.")
    with state.reading() as present, state.reading(baseline=against_baseline) as baseline:
        after = present.as_of(number(parameters, "until"))
        before = baseline if against_baseline else after
        b = selection_of(after, parameters)
        a = b._replace(start_ns=start, end_ns=end)
        if against_baseline:
            # PIDs and thread ids of one run do not apply to another.
            a = a._replace(pids=(), threads=tuple(t for t in a.threads if not t.isdigit()))
        ops = [number(parameters, name, largest=1e30) for name in ("a_ops", "b_ops")]
        ops_a, ops_b = ops if all(count and count >= 1 for count in ops) else (None, None)
        yield Side(before, a, ops_a), Side(after, b, ops_b)


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("diff", __name__)

    @routes.get("/api/diff")
    def diff() -> Response:
        with sides(state, request.args) as (a, b):
            return reply(comparison(a, b))

    return routes
