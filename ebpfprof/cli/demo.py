"""`ebpfprof demo`: profiles the bundled program, whose source is demo/bookshop.c."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host
from ebpfprof.common.errors import UserError

PROGRAM = Path(__file__).parent.parent / "demo/bookshop"
# Not $TMPDIR, which under sudo may be root's alone.
PUBLIC_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm", "/run", "/var/cache")


@click.command()
@recording_flags
def command(options: RunOptions) -> None:
    """Profile a bundled busy, leaking program, until Ctrl-C."""
    require_recording_host()
    from ebpfprof.capture.session.command import Command

    with public_copy() as program:
        click.echo("Starting bookshop, a busy and leaking C program. Ctrl-C stops it.", err=True)
        target = Command([program], {})
        try:
            options.record(target, target.name, sys.stdout)
        finally:
            target.interrupt(signal.SIGKILL)
            target.wait()


@contextlib.contextmanager
def public_copy() -> Iterator[str]:
    """The program runs as the user who called sudo, who may be shut out of the installation."""
    if not PROGRAM.exists():
        raise UserError(
            "The demo program is missing from this installation.",
            "Install ebpfprof again, or run `make bpf` in a checkout.",
        )
    parent = next(filter(can_hold_programs, PUBLIC_FOLDERS), None)
    if parent is None:
        raise UserError(
            f"The demo program can be run from none of {', '.join(PUBLIC_FOLDERS)}.",
            "Mount one of them writable and without noexec.",
        )
    with tempfile.TemporaryDirectory(prefix="ebpfprof-demo-", dir=parent) as folder:
        copy = shutil.copyfile(PROGRAM, os.path.join(folder, PROGRAM.name))
        os.chmod(copy, 0o755)
        os.chmod(folder, 0o755)
        yield copy


def can_hold_programs(folder: str) -> bool:
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
