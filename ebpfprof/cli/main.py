"""The `ebpfprof` command: finds the chosen command's module and turns errors into exit statuses.

A module of this package that has a `command` attribute is the command of the same name.
"""

import contextlib
import errno
import gc
import importlib
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from ebpfprof import __version__, cli
from ebpfprof.common.errors import UserError
from ebpfprof.common.stderr import say, warn

# `run` passes on its command's status, so its own failures take the one that env and timeout use.
RUN_FAILED = 125


def caller_environment() -> dict[bytes, bytes]:
    """The environment that we were started with, without what we or Python have set since."""
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    return {name: value for name, equals, value in entries if name and equals}


class LazyCommands(click.Group):
    """Imports only the chosen command, so that none pays for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(cli.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(importlib.import_module(f"{cli.__name__}.{cmd_name}"), "command", None)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if self.get_command(ctx, args[0]) is None:
            import difflib

            similar = difflib.get_close_matches(args[0], self.list_commands(ctx))
            hints = [f" Did you mean '{name}'?" for name in similar if self.get_command(ctx, name)]
            ctx.fail(f"No such command '{args[0]}'.{hints[0] if hints else ''}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=LazyCommands,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Start with `sudo ebpfprof demo` or `sudo ebpfprof attach PID`.",
)
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.pass_context
def commands(ctx: click.Context) -> None:
    """Profile running Linux programs without restarting or rebuilding them."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main() -> NoReturn:
    replace_closed_streams()
    # OpenBLAS would start a spinning thread per core when numpy is imported; we multiply no matrix.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Imports make many objects and no garbage.
    gc.set_threshold(100_000)
    # Python maps its stack in pieces of 16 KB, and unmaps each as soon as a call returns from it:
    # thousands of times in numpy's import. A large frame gets a piece with room for all its calls.
    exit_status.__code__ = exit_status.__code__.replace(co_stacksize=1 << 15)
    status = exit_status(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    # Every command closes what it has opened. Python's own teardown would take 12 ms more.
    os._exit(status)


def exit_status(arguments: list[str]) -> int:
    """Run a command line. A command ends with another status than 0 by `sys.exit`."""
    failed, misused = (RUN_FAILED, RUN_FAILED) if arguments[:1] == ["run"] else (1, 2)
    try:
        try:
            with commands.make_context("ebpfprof", arguments) as ctx:
                commands.invoke(ctx)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as early:
        return early.exit_code
    except SystemExit as chosen:
        return int(chosen.code or 0)
    except UserError as error:
        complain(error.cause, error.remedy)
        return failed
    except click.ClickException as error:
        misuse = error.ctx if isinstance(error, click.UsageError) else None
        path = misuse.command_path if misuse else "ebpfprof"
        complain(" ".join(error.format_message().split()), f"See `{path} --help`.")
        return misused
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            complain(f"Cannot write: {error.strerror}.", "Free some space, or write elsewhere.")
        elif isinstance(error, OSError) and not is_writable(1):
            complain("Cannot write to stdout: it is not open for that.", "Redirect it elsewhere.")
        elif isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            complain(f"{error.strerror}.", "Raise the limit, as with `ulimit -n 65536`.")
        else:
            sys.excepthook(type(error), error, error.__traceback__)
        return failed
    return 0


def is_writable(stream: int) -> bool:
    """Not if it was opened for reading, or is a terminal that has hung up."""
    try:
        os.write(stream, b"")
    except OSError:
        return False
    return True


def complain(cause: str, remedy: str) -> None:
    warn(cause)
    say(remedy)


def replace_closed_streams() -> None:
    """With /dev/null. Or the next file that we open would take the number, and get our output.

    A command that we start finds them closed, as they were.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.open(os.devnull, os.O_RDWR)  # gets the lowest free number, which is this one
            stream = open(number, "w" if number else "r", errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
