"""`ebpfprof leaks`."""

import sys

import click
from msgspec.structs import replace

from ebpfprof.cli.options import json_flag
from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.errors import UserError

_DURATION_S = 30


@click.command("leaks")
@click.argument("pid", type=click.IntRange(min=1))
@json_flag
@recording_flags
def command(pid: int, as_json: bool, options: RunOptions) -> None:
    """Watch a running process, for 30 s by default, and say which lines leak."""
    if options.settings[HEAP] == "off":
        raise UserError("Leaks cannot be found with --heap off.", "Leave that flag out.")
    require_recording_host()
    from ebpfprof.capture.session.targets import RunningProcesses

    targets = RunningProcesses((pid,), command="leaks")
    settings = replace(options.settings, leak_hunt=True)
    duration_s = options.duration_s or _DURATION_S
    options = options._replace(settings=settings, duration_s=duration_s)
    options.record(targets, targets.names[0], sys.stdout, as_json=as_json)
