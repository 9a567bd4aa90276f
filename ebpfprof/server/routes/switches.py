"""`POST /api/switch`: turns one of a daemon's collectors on or off for one process."""

from typing import Any, Literal

import msgspec
from flask import Blueprint, Response, request
from werkzeug.exceptions import Conflict, NotFound

from ebpfprof.common.collectors import switches
from ebpfprof.common.errors import UserError
from ebpfprof.common.text import alternatives
from ebpfprof.recording.model import Switch
from ebpfprof.server.state import ServerState

_FIELDS: list[tuple[str, Any]] = [("pid", int), ("collector", Literal[*switches()]), ("on", bool)]
_Request: Any = msgspec.defstruct("Request", _FIELDS, forbid_unknown_fields=True)


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("switches", __name__)

    @routes.post("/api/switch")
    def switch() -> Response:
        if state.switch is None:
            raise Conflict("Only a running `ebpfprof system` has switches.")
        try:
            asked = msgspec.json.decode(request.get_data(), type=_Request)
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

    return routes
