"""`ebpfprof leaks`."""

import os
import sys

import click
from msgspec.structs import replace

from ebpfprof.cli.main import caller_environment, complain
from ebpfprof.cli.options import json_flag
from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host
from ebpfprof.cli.run import jit_flags_flag
from ebpfprof.common.collectors import HEAP
from ebpfprof.common.errors import UserError

_DURATION_S = 30
_GROWING = 3


class _PidOrCommand(click.Command):
    """Passes what follows `--` as `arguments`. Flags may come before or after a PID."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["arguments"] = args[at + 1 :]
        return rest


@click.command("leaks", cls=_PidOrCommand)
@click.argument("pid", metavar="PID | -- CMD...", type=click.IntRange(min=1), required=False)
@click.option("--fail", is_flag=True, help=f"Exit with {_GROWING} if a verdict is `growing`.")
@json_flag
@jit_flags_flag
@recording_flags
def command(
    pid: int | None,
    arguments: list[str],
    fail: bool,
    as_json: bool,
    jit_flags: bool,
    options: RunOptions,
) -> None:
    """Watch a process, for 30 s by default, and say which lines leak.

    A command after `--` is started as by `run`. When the time is up it is ended, with all that it
    has started. If it fails before that, its exit status is passed on.
    """
    if (pid is None) == (not arguments):
        raise click.UsageError("Give either a PID, or a command after `--`.")
    if options.settings[HEAP] == "off":
        raise UserError("Leaks cannot be found with --heap off.", "Leave that flag out.")
    require_recording_host()
    settings = replace(options.settings, leak_hunt=True)
    options = options._replace(settings=settings, duration_s=options.duration_s or _DURATION_S)
    if pid is None:
        growing, status = _watch_command(arguments, options, as_json, jit_flags)
    else:
        from ebpfprof.capture.session.targets import RunningProcesses

        targets, status = RunningProcesses((pid,), command="leaks"), 0
        growing = options.record(targets, targets.names[0], sys.stdout, as_json=as_json).growing
    if fail and growing:
        sys.exit(_GROWING)
    sys.exit(1 if fail and status == _GROWING else status)


def _watch_command(
    arguments: list[str], options: RunOptions, as_json: bool, jit_flags: bool
) -> tuple[bool, int]:
    """Whether anything is growing, and the command's status."""
    from ebpfprof.capture.session.command import CannotStart
    from ebpfprof.capture.session.supervised import SupervisedCommand
    from ebpfprof.common.runtimes import prepared_environment

    target, given = None, caller_environment()
    try:
        environment = prepared_environment(given) if jit_flags else given
        # Nothing but the JSON may appear on stdout.
        target = SupervisedCommand(arguments, environment, stdout_to_stderr=as_json)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        growing = options.record(target, target.name, sys.stdout, as_json=as_json).growing
    except CannotStart as error:
        complain(error.cause, error.remedy)
        sys.exit(error.status)
    finally:
        status = target.wait() if target else 0
    return growing, status
