"""`ebpfprof export`: one profile of a recording in another tool's format."""

import os
import sys
from pathlib import Path

import click

from ebpfprof import formats
from ebpfprof.cli.reading import TIME, check_selection, explain_if_empty, open_named
from ebpfprof.errors import UserError
from ebpfprof.recording.destination import Destination, cannot_write
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.text import printable


@click.command("export")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--profile", default="cpu", show_default=True, metavar="NAME", help="What to export.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(formats.names()),
    help="[default: by the extension of -o, else folded]",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, readable=False),
    help="Write here instead of to stdout.",
)
@click.option("--force", is_flag=True, help="Replace the output file if it exists.")
@click.option("--pid", "pids", type=int, multiple=True, help="Only this process. Repeatable.")
@click.option(
    "--thread", "threads", multiple=True, metavar="TID|NAME", help="Only this thread. Repeatable."
)
@click.option("--from", "start_ns", type=TIME, help="Only from this many seconds after the start.")
@click.option("--to", "end_ns", type=TIME, help="Only up to this many seconds after the start.")
@click.option("--lines", is_flag=True, help="Tell the source lines of a function apart.")
@click.option("--interpreter-frames", is_flag=True, help="Keep an interpreter's own C frames.")
def command(
    file: Path,
    profile: str,
    format_name: str | None,
    output: Path | None,
    force: bool,
    pids: tuple[int, ...],
    threads: tuple[str, ...],
    start_ns: int | None,
    end_ns: int | None,
    lines: bool,
    interpreter_frames: bool,
) -> None:
    """Convert a recording to a flame graph, or for another tool."""
    if output == Path("-"):
        output = None
    format_name = format_name or (output and formats.name_for_file(output.name)) or "folded"
    chosen = formats.load(format_name)
    if output is None and chosen.binary and sys.stdout.isatty():
        raise UserError(
            f"The {format_name} format is binary and would garble the terminal.",
            f"Add -o profile{chosen.extensions[0]}, or redirect the output.",
        )
    selection = Selection(profile, pids, threads, start_ns, end_ns, lines, interpreter_frames)
    with open_named(file) as recording:
        check_selection(recording, selection)
        if notice := explain_if_empty(recording, selection):
            click.echo(notice, err=True)
        if output is None:
            chosen.write(recording, selection, sys.stdout.buffer)
        else:
            _write_file(chosen, recording, selection, output, force)


def _write_file(
    chosen: formats.Format, recording: Recording, selection: Selection, output: Path, force: bool
) -> None:
    if os.path.exists(output) and output.samefile(recording.path):
        raise UserError(
            f"{printable(str(output))} is the recording itself.", "Choose another name with -o."
        )
    destination = None if _is_stream(output) else Destination(output, force=force)
    try:
        with output.open("ab") as out:
            chosen.write(recording, selection, out)
    except BaseException as error:
        if destination:
            destination.undo()
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise cannot_write(output, error) from error
        raise
    if destination:
        destination.keep()


def _is_stream(output: Path) -> bool:
    """A device, a pipe or a name for a descriptor is written to, not replaced."""
    if not os.path.exists(output) or output.is_dir():
        return False
    names_descriptor = str(output.parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    return not output.is_file() or (names_descriptor and output.is_symlink())
