"""`ebpfprof run`."""

import os
import sys

import click

from ebpfprof.cli.main import caller_environment, complain
from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host
from ebpfprof.common.errors import UserError

jit_flags_flag = click.option(
    "--jit-flags/--no-jit-flags",
    default=True,
    help="Give runtimes with a JIT compiler the flags that their frames need (the default).",
)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("arguments", metavar="-- CMD...", nargs=-1, required=True)
@jit_flags_flag
@recording_flags
def command(arguments: tuple[str, ...], jit_flags: bool, options: RunOptions) -> None:
    """Profile a command from its first instruction.

    It runs as the user who called sudo and keeps its stdin and stdout; the report goes to stderr.
    The exit status is the command's, 127 if it is not found, or 125 if ebpfprof fails.
    """
    # The command is never ended on our account, and is always waited for.
    require_recording_host()
    from ebpfprof.capture.session.command import OUR_FAILURE, CannotStart, Command
    from ebpfprof.common.runtimes import prepared_environment

    target = None
    try:
        given = caller_environment()
        target = Command(arguments, prepared_environment(given) if jit_flags else given)
        # They are the command's alone, so that its closing them is seen at the other end.
        with open(os.devnull, "r+b") as nothing:
            for stream in (0, 1):
                os.dup2(nothing.fileno(), stream)
        options.record(target, target.name, sys.stderr)
    except UserError as error:
        complain(error.cause, error.remedy)
        sys.exit(error.status if isinstance(error, CannotStart) else OUR_FAILURE)
    finally:
        status = target.wait() if target else OUR_FAILURE
    sys.exit(status)
