"""`POST /api/switch`: turns one of a daemon's collectors on or off for one process."""

import msgspec
from flask import Blueprint, Response, request
from werkzeug.exceptions import Conflict, NotFound

from ebpfprof.common.errors import UserError
from ebpfprof.common.switches import SwitchName
from ebpfprof.recording.model import Switch
from ebpfprof.server.site import Site


class _Wish(msgspec.Struct, forbid_unknown_fields=True):
    pid: int
    collector: SwitchName
    on: bool


def blueprint(site: Site) -> Blueprint:
    routes = Blueprint("switches", __name__)

    @routes.post("/api/switch")
    def switch() -> Response:
        if site.switch is None:
            raise Conflict("Only a running `ebpfprof system` has switches.")
        try:
            wish = msgspec.json.decode(request.get_data(), type=_Wish)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UserError(
                f"{error}.",
                'Send {"pid": 1234, "collector": "heap", "gc", "off_cpu" or "locks",'
                ' "on": true or false}.',
            ) from None
        with site.reading() as recording:
            running = (p for p in recording.processes.values() if p.end_ns is None)
            process = max((p.id for p in running if p.pid == wish.pid), default=None)
        if process is None:
            raise NotFound(f"Process {wish.pid} is not running, or has not been sampled yet.")
        site.switch(Switch(process, wish.pid, wish.collector, wish.on))
        return Response(msgspec.json.encode(wish), 202, mimetype="application/json")

    return routes
