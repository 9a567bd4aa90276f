"""`ebpfprof export`: one profile of a recording in another tool's format."""

import sys
from pathlib import Path
from typing import Any

import click

from ebpfprof.cli.options import PATH, force_flag
from ebpfprof.cli.reading import TIME, check_selection, explain_if_empty, open_named
from ebpfprof.cli.writing import output_file
from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable
from ebpfprof.output import formats
from ebpfprof.recording.selection import Selection


@click.command("export")
@click.argument("file", type=PATH)
@click.option("--profile", default="cpu", show_default=True, metavar="NAME", help="What to export.")
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(formats.EXTENSIONS)),
    help="[default: by the extension of -o, else folded]",
)
@click.option("-o", "--output", type=PATH, help="Write here instead of to stdout.")
@force_flag
@click.option("--pid", "pids", type=int, multiple=True, help="Only this process. Repeatable.")
@click.option(
    "--thread", "threads", multiple=True, metavar="TID|NAME", help="Only this thread. Repeatable."
)
@click.option("--from", "start_ns", type=TIME, help="Only from this many seconds after the start.")
@click.option("--to", "end_ns", type=TIME, help="Only up to this many seconds after the start.")
@click.option("--lines", is_flag=True, help="Tell the source lines of a function apart.")
@click.option("--interpreter-frames", is_flag=True, help="Keep an interpreter's own C frames.")
def command(
    file: Path, format_name: str | None, output: Path | None, force: bool, **filters: Any
) -> None:
    """Convert a recording to a flame graph, or for another tool."""
    if output == Path("-"):
        output = None
    format_name = format_name or _format_for(output)
    write = formats.load(format_name)
    if output is None and format_name in formats.BINARY and sys.stdout.isatty():
        raise UserError(
            f"The {format_name} format is binary and would garble the terminal.",
            f"Add -o profile{formats.EXTENSIONS[format_name][0]}, or redirect the output.",
        )
    selection = Selection(**filters)
    with open_named(file) as recording:
        check_selection(recording, selection)
        if notice := explain_if_empty(recording, selection):
            click.echo(notice, err=True)
        if output is None:
            write(recording, selection, sys.stdout.buffer)
        else:
            with output_file(output, [file], force=force) as out:
                write(recording, selection, out)


def _format_for(output: Path | None) -> str:
    name = output and formats.name_for_file(output.name)
    if output and output.suffix and not name:
        click.echo(
            f"{printable(output.name)} gets folded stacks, since its extension names no format."
            " Choose another with --format.",
            err=True,
        )
    return name or "folded"
