"""`ebpfprof diff`: what has become dearer or cheaper between two recordings."""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec

from ebpfprof import text
from ebpfprof.analysis.diff import DEFAULT_DRIFT, Side, compare
from ebpfprof.cli.reading import TIME, check_selection, open_named
from ebpfprof.errors import UserError
from ebpfprof.recording.selection import Selection
from ebpfprof.report import comparison as comparison_text
from ebpfprof.report import layout

REGRESSION = 3
"""The exit status for `--fail-above`, apart from 1 for an error and 2 for wrong usage."""

_FILE = click.Path(path_type=Path, readable=False)
Range = tuple[int, int] | None


def percentage(value: str | float) -> float:
    try:
        number = float(str(value).removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{value!r} is not a percentage such as 5 or 2.5%.")
    return number


def count(value: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 1e-9 <= number <= 1e30:
        raise ValueError(f"{value!r} is not a count above 0.")
    return number


@click.command("diff")
@click.argument("a", type=_FILE)
@click.argument("b", type=_FILE)
@click.option(
    "--profile", default="cpu", show_default=True, metavar="NAME", help="What to compare."
)
@click.option(
    "--ops",
    type=count,
    nargs=2,
    metavar="A_COUNT B_COUNT",
    help="Compare per operation instead of per second.",
)
@click.option(
    "--fail-above",
    type=percentage,
    metavar="PERCENT",
    help=f"Exit with {REGRESSION} if a function has grown by more than this share of A's total.",
)
@click.option(
    "--drift",
    type=percentage,
    default=DEFAULT_DRIFT * 100,
    show_default=True,
    metavar="PERCENT",
    help="How far the machine's speed may differ between A and B.",
)
@click.option("--range-a", type=TIME, nargs=2, metavar="FROM TO", help="Only these seconds of A.")
@click.option("--range-b", type=TIME, nargs=2, metavar="FROM TO", help="Only these seconds of B.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def command(
    a: Path,
    b: Path,
    profile: str,
    ops: tuple[float, float] | None,
    fail_above: float | None,
    drift: float,
    range_a: Range,
    range_b: Range,
    as_json: bool,
) -> None:
    """Compare recording B with the baseline A."""
    with ExitStack() as stack:
        first = stack.enter_context(open_named(a))
        second = first if a == b else stack.enter_context(open_named(b))
        sides = []
        for recording, span, done in zip(
            (first, second), (range_a, range_b), ops or (None, None), strict=True
        ):
            start, end = span or (None, None)
            selection = Selection(profile, start_ns=start, end_ns=end)
            check_selection(recording, selection)
            sides.append(Side(recording, selection, done))
        comparison = compare(sides[0], sides[1], drift / 100)

    # A gate must not pass because a recording went wrong.
    for path, samples in ((a, comparison.samples_a), (b, comparison.samples_b)):
        if not samples:
            raise UserError(
                f"{path} has no {profile} samples to compare.", "Record it again, under load."
            )
    limit = math.inf if fail_above is None else fail_above / 100
    over = [change for change in comparison.findings if change.growth > limit]
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(comparison) | {"failed": bool(over)}, indent=2))
    else:
        layout.show(comparison_text.lines(comparison, layout.width_of(sys.stdout)), sys.stdout)
    if over:
        click.echo(
            f"{text.printable(over[0].function)} has grown by {text.percent(over[0].growth)}"
            f" of A's total, above the limit of {fail_above:g}%.",
            err=True,
        )
        sys.exit(REGRESSION)
