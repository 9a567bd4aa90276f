"""`ebpfprof attach`."""

import sys

import click

from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host


@click.command("attach")
@click.argument("pids", metavar="PID...", type=click.IntRange(min=1), nargs=-1, required=True)
@recording_flags
def command(pids: tuple[int, ...], options: RunOptions) -> None:
    """Profile running processes and their later children."""
    require_recording_host()
    from ebpfprof.capture.session.targets import RunningProcesses

    targets = RunningProcesses(pids)
    options.record(targets, targets.names[0], sys.stdout)
