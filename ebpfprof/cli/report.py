"""`ebpfprof report`: what a recording says."""

import json
import sys
from pathlib import Path

import click

from ebpfprof.cli.options import PATH, json_flag
from ebpfprof.cli.reading import open_named
from ebpfprof.output.report import Report, layout, tables


@click.command("report")
@click.argument("file", type=PATH)
@json_flag
@click.option("--table", type=click.Choice(list(tables.TABLES)), help="Print this table instead.")
@click.option("--sort", metavar="COLUMN", help="Sort the table by a column, named as in its JSON.")
def command(file: Path, as_json: bool, table: str | None, sort: str | None) -> None:
    """Print the report of a recording."""
    if sort and not table:
        raise click.UsageError("--sort needs --table.")
    with open_named(file) as recording:
        report, width = Report(recording), layout.width_of(sys.stdout)
        chosen = tables.build(report.results, table) if table else None
        chosen = chosen.sorted_by(sort) if chosen and sort else chosen
        if as_json:
            document = report.document()
            if table and chosen:
                document[table] = chosen.document()
            click.echo(json.dumps(document, indent=2))
        elif chosen:
            layout.show([*report.header(width), [], *chosen.lines(width)], sys.stdout)
        else:
            layout.show(report.lines(width), sys.stdout)
