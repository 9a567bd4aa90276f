"""The result of a diff, for a terminal."""

from collections.abc import Iterator

from ebpfprof.analysis.diff import SMALLEST_CHANGE, Change, Comparison
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style, cells, fit, paragraph
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.recording.selection import profile_named

_FIGURES_WIDTH = 47


def signed(share: float) -> str:
    return f"{share:+.1%}" if abs(share) < 0.0995 else f"{share:+,.0%}"


def lines(comparison: Comparison, width: int) -> list[Line]:
    unit, findings = comparison.unit, comparison.findings
    number = text.counted(len(findings), "change") if findings else "No change"
    least = (
        f"of {SMALLEST_CHANGE:.0%} of the total or more"
        if comparison.counted
        else "beyond the noise"
    )
    found = paragraph(f"{number} {least}.", width, Style.STRONG)
    if findings:
        columns = [
            Column("growth", "OF TOTAL", "share"),
            Column("a", "A", unit),
            Column("b", "B", unit),
            Column("change", "CHANGE", "share"),
            Column("against_rest", "VS REST", "share"),
            Column("function", "HOLDER" if comparison.counted else "FUNCTION", "name"),
        ]
        rows = [_row(change, max(width - _FIGURES_WIDTH, 24)) for change in findings]
        found += [[], *Table(columns, rows).lines(width), []]

    a, b = comparison.total_a, comparison.total_b
    per = f" per {comparison.per}" if comparison.per else ""
    samples = f"{comparison.samples_a:,} and {comparison.samples_b:,} samples"
    source = "the last snapshots" if comparison.counted else samples
    totals = (
        f"{profile_named(comparison.profile).title}{per}: {text.quantity(a, unit)} in A,"
        f" {text.quantity(b, unit)} in B{f' ({signed(b / a - 1)})' if a else ''}, from {source}."
    )
    found += paragraph(totals, width) + paragraph(" ".join(remarks(comparison)), width, Style.FAINT)
    for caveat in comparison.caveats:
        found += paragraph(caveat, width, Style.WARNING)
    return found


def _name(change: Change, room: int) -> str:
    """The function first. Its file and its caller are added where there is room."""
    callees = f" and its {'other ' * bool(change.without)}callees" if change.with_callees else ""
    name = fit(change.function, room - len(callees))
    if change.file and cells(longer := f"{name} {change.file}") + len(callees) <= room:
        name = longer
    name += callees
    left = room - cells(f"{name} <- ")
    if change.caller and left >= min(cells(change.caller), 12):
        name += f" <- {fit(change.caller, left)}"
    return name


def _row(change: Change, room: int) -> list[Value]:
    moved = "new" if not change.a else signed(change.b / change.a - 1) if change.b else "gone"
    against_rest = signed(change.against_rest) if change.against_rest and change.b else None
    return [signed(change.growth), change.a, change.b, moved, against_rest, _name(change, room)]


def remarks(comparison: Comparison) -> Iterator[str]:
    """How all costs moved together, and how small a change would have shown."""
    rest = comparison.rest_change
    if rest is not None and comparison.rest_changed:
        yield (
            f"Costs moved together by {signed(rest)}, more than a machine's drift explains:"
            " check that A and B had the same load and as much of the CPU, or give --ops."
        )
    elif rest is not None and abs(rest) >= 0.05:
        yield (
            f"The {'rest' if comparison.findings else 'whole'} moved together by {signed(rest)},"
            " which chance, or a machine's speed or load, can explain."
        )
    if comparison.sensitivity is None:
        yield "There are too few samples to see any but the grossest change."
    elif not comparison.counted:
        yield (
            "A function with a tenth of the total must grow by about"
            f" {comparison.sensitivity:.0%} to show; more samples show less."
        )
