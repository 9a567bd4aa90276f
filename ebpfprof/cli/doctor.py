"""`ebpfprof doctor`: what this host supports, and how to fix what it lacks."""

import os
import sys

import click

from ebpfprof.capture.kernel.host import REQUIREMENTS, Check
from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable

COLOURS = {"ok": "green", "FAILED": "red", "limited": "yellow", "untried": "bright_black"}


def examine(check: Check, unfit: bool) -> tuple[str, list[str]]:
    """The verdict, and the lines that explain it."""
    if check.needs_root and os.geteuid() != 0:
        return "untried", ["needs root"]
    # On an unfit host these would only fail again, less clearly, or be unsafe.
    if check.needs_root and unfit:
        return "untried", ["needs what failed above"]
    try:
        return "ok", check.attempt().split("\n")
    except UserError as error:
        return "limited" if check.optional else "FAILED", [error.cause, error.remedy]


@click.command()
def command() -> None:
    """Say what this host supports and how to fix what it lacks.

    Exits with status 1 if something that profiling needs is missing.
    """
    from ebpfprof.cli.checks import CHECKS

    every = [*REQUIREMENTS, *CHECKS]
    width = max(len(check.name) for check in every)
    verdicts: list[str] = []
    for check in every:
        verdict, lines = examine(check, unfit="FAILED" in verdicts and check not in REQUIREMENTS)
        verdicts.append(verdict)
        margin = f"{verdict:7}  {check.name:{width}}  "
        text = f"\n{' ' * len(margin)}".join(map(printable, lines))
        click.echo(margin.replace(verdict, click.style(verdict, fg=COLOURS[verdict]), 1) + text)
    if "FAILED" in verdicts:
        click.echo("\nThis host cannot profile until what failed is fixed.")
        sys.exit(1)
    if "untried" in verdicts:
        click.echo("\nNothing is known to be missing. Run `sudo ebpfprof doctor` to try the rest.")
    else:
        click.echo("\nThis host can profile. Try `sudo ebpfprof demo`.")
