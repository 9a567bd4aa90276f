"""`ebpfprof diff`: what has become more or less costly between two recordings."""

import json
import math
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec

from ebpfprof.analysis.diff import DEFAULT_DRIFT, EXACT_DRIFT, Comparison, Side, compare
from ebpfprof.cli.options import PATH, force_flag, json_flag, number
from ebpfprof.cli.reading import TIME, check_selection, open_named
from ebpfprof.cli.writing import output_file
from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.output.report import comparison as comparison_text
from ebpfprof.output.report import layout
from ebpfprof.recording.selection import Selection

REGRESSION = 3
"""The exit status for `--fail-above`, apart from 1 for an error and 2 for wrong usage."""

Range = tuple[int, int] | None


def percentage(value: str | float) -> float:
    if not 0 <= (percent := number(str(value).removesuffix("%"))) < math.inf:
        raise ValueError(f"{value!r} is not a percentage such as 5 or 2.5%.")
    return percent


def count(value: str) -> float:
    if not 1e-9 <= (amount := number(value)) <= 1e30:
        raise ValueError(f"{value!r} is not a count above 0.")
    return amount


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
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
    metavar="PERCENT",
    help="How far the machine's speed may differ between A and B."
    f"  [default: {DEFAULT_DRIFT:.0%}; {EXACT_DRIFT:.0%} for heap amounts per operation]",
)
@click.option("--range-a", type=TIME, nargs=2, metavar="FROM TO", help="Only these seconds of A.")
@click.option("--range-b", type=TIME, nargs=2, metavar="FROM TO", help="Only these seconds of B.")
@json_flag
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE.html",
    help="Also write the differential flame graph.",
)
@force_flag
def command(
    a: Path,
    b: Path,
    profile: str,
    ops: tuple[float, float] | None,
    fail_above: float | None,
    drift: float | None,
    range_a: Range,
    range_b: Range,
    as_json: bool,
    output: Path | None,
    force: bool,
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
        comparison = compare(sides[0], sides[1], None if drift is None else drift / 100)
        # A gate must not pass because a recording went wrong.
        for path, samples in ((a, comparison.samples_a), (b, comparison.samples_b)):
            if not samples:
                raise UserError(
                    f"{path} has no {profile} samples to compare.", "Record it again, under load."
                )
        if output:
            with output_file(output, [a, b], force=force) as out:
                out.write(_page(sides[0], sides[1], comparison))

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
    if fail_above is not None and (warning := _too_coarse(comparison, fail_above)):
        click.echo(warning, err=True)


def _page(a: Side, b: Side, comparison: Comparison) -> bytes:
    from ebpfprof.output.dashboard.export import diff_snapshot
    from ebpfprof.output.dashboard.page import standalone_page

    return standalone_page(diff_snapshot(a, b, comparison))


def _too_coarse(comparison: Comparison, fail_above: float) -> str | None:
    """Passing means little if growth at the limit would not have shown."""
    remedy = "Record for longer, or with a higher --hz."
    if comparison.sensitivity is None:
        return f"Passed, but with too few samples for that to mean much. {remedy}"
    # That of a function with a tenth of the total, as a share of the total.
    if (visible := comparison.sensitivity / 10) * 100 > fail_above > 0:
        return (
            f"Passed, but growth under about {text.percent(visible)} of the total would not have"
            f" shown, and the limit is {fail_above:g}%. {remedy}"
        )
    return None
