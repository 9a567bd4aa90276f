"""`/api/…`: the dashboard's documents, as JSON or packed, and a daemon's switches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import msgspec
from flask import Blueprint, Response, request
from msgspec.structs import replace
from werkzeug.exceptions import Conflict, NotFound

from ebpfprof.analysis.diff import Side
from ebpfprof.common.collectors import switches
from ebpfprof.common.errors import UserError
from ebpfprof.common.text import alternatives
from ebpfprof.output.dashboard.comparison import comparison
from ebpfprof.output.dashboard.documents import DOCUMENTS
from ebpfprof.output.dashboard.documents.overview import RunSummary
from ebpfprof.output.dashboard.packing import pack, to_json
from ebpfprof.output.dashboard.parameters import Parameters, nanoseconds, number, selection_of
from ebpfprof.recording.model import Switch
from ebpfprof.server.state import ServerState

PACKED = "application/octet-stream"
_FIELDS: list[tuple[str, Any]] = [("pid", int), ("collector", Literal[*switches()]), ("on", bool)]
_SwitchRequest: Any = msgspec.defstruct("Request", _FIELDS, forbid_unknown_fields=True)


def reply(document: object) -> Response:
    if request.headers.get("Accept") == PACKED:
        return Response(pack(document), mimetype=PACKED)
    return Response(to_json(document), mimetype="application/json")


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("api", __name__)

    @routes.get("/api/<name>")
    def answer(name: str) -> Response:
        if name not in DOCUMENTS:
            raise NotFound(f"There is no such document. Use one of: {', '.join(DOCUMENTS)}.")
        if page := request.args.get("page"):
            state.live_pages.add(page)
        with state.reading() as present:
            present.as_of(number(request.args, "shown"))  # Keeps a paused page's moment in use.
            recording = present.as_of(number(request.args, "until"))
            selection = selection_of(recording, request.args)
            document = DOCUMENTS[name].document(recording, selection, request.args)
            if isinstance(document, RunSummary):
                recording.remember()  # A live page's other requests stop at this moment.
                document = replace(
                    document, has_baseline=state.has_baseline, has_switches=bool(state.switch)
                )
        response = reply(document)
        response.headers["Recording-Started"] = str(recording.run.started_unix_ns)
        if page := request.args.get("left"):
            response.call_on_close(partial(state.live_pages.remove, page))
        return response

    @routes.get("/api/diff")
    def diff() -> Response:
        with sides(state, request.args) as (a, b):
            return reply(comparison(a, b))

    routes.add_url_rule("/api/switch", "switch", partial(_switch, state), methods=["POST"])
    return routes


@contextmanager
def sides(state: ServerState, parameters: Parameters) -> Iterator[tuple[Side, Side]]:
    """B is the selection. A is the range from `a_from` to `a_to`, or else the baseline."""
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


def _switch(state: ServerState) -> Response:
    """Turns one of a daemon's collectors on or off for one process."""
    if state.switch is None:
        raise Conflict("Only a running `ebpfprof system` has switches.")
    try:
        asked = msgspec.json.decode(request.get_data(), type=_SwitchRequest)
    except (msgspec.DecodeError, UnicodeError) as error:
        names = alternatives([f'"{name}"' for name in switches()])
        remedy = f'Send {{"pid": 1234, "collector": {names}, "on": true or false}}.'
        raise UserError(f"{error}.", remedy) from None
    with state.reading() as recording:
        running = (p for p in recording.processes.values() if p.end_ns is None)
        process = max((p.id for p in running if p.pid == asked.pid), default=None)
    if process is None:
        raise NotFound(f"Process {asked.pid} is not running, or has not been sampled yet.")
    state.switch(Switch(process, asked.pid, asked.collector, asked.on))
    return Response(msgspec.json.encode(asked), 202, mimetype="application/json")
