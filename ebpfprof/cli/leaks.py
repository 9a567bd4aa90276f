"""`ebpfprof leaks`."""

import sys

import click
from msgspec.structs import replace

from ebpfprof.cli.options import json_flag
from ebpfprof.cli.recording_flags import Request, recording_flags, require_recording_host
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.errors import UserError

_DURATION_S = 30


@click.command("leaks")
@click.argument("pid", type=click.IntRange(min=1))
@json_flag
@recording_flags
def command(pid: int, as_json: bool, request: Request) -> None:
    """Watch a running process, for 30 s by default, and say which lines leak."""
    if request.settings[HEAP] == "off":
        raise UserError("Leaks cannot be found with --heap off.", "Leave that flag out.")
    require_recording_host()
    from ebpfprof.capture.session.targets import RunningProcesses

    targets = RunningProcesses((pid,), command="leaks")
    settings = replace(request.settings, leak_hunt=True)
    duration_s = request.duration_s or _DURATION_S
    request = request._replace(settings=settings, duration_s=duration_s)
    request.record(targets, targets.names[0], sys.stdout, as_json=as_json)
