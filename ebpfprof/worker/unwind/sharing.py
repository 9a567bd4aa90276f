"""Lets FDEs that have the same program share one run of it. In C++ two in three do."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, U8, U16, Rows, batches, ranges
from ebpfprof.worker.unwind.table import Layer, TableBuilder

_BATCH_ROWS = 1 << 15


class ProgramRows(NamedTuple):
    """The rows of each program in turn."""

    offsets: I64
    """From the start of the function. A program's first is 0."""
    rule_indexes: U16
    counts: I64
    """For each program."""


def distinct_programs(data: U8, fdes: Rows) -> tuple[Rows, I64]:
    """An FDE for each, from 0 to the size of its longest function; and each FDE's number."""
    view, firsts = data.data, dict[tuple[int, bytes], int]()
    columns = (fdes[name].data for name in ("cie_program", "program", "program_size"))
    first_alike = np.fromiter(
        (
            firsts.setdefault((cie, view[at : at + size].tobytes()), number)
            for number, (cie, at, size) in enumerate(zip(*columns, strict=True))
        ),
        np.int64,
        len(fdes),
    )
    is_first = first_alike == np.arange(len(fdes))
    programs, numbers = fdes[is_first], (np.cumsum(is_first) - 1)[first_alike]
    programs["start"] = programs["end"] = 0
    np.maximum.at(programs["end"], numbers, fdes["end"] - fdes["start"])
    return programs, numbers


def lay_out(builder: TableBuilder, rows: ProgramRows, fdes: Rows, numbers: I64) -> Layer:
    """Gives each FDE the rows of its program, as far as its function reaches."""
    firsts, counts = (np.cumsum(rows.counts) - rows.counts)[numbers], rows.counts[numbers]
    layers = []
    for which in batches(counts, _BATCH_ROWS):
        taken = ranges(firsts[which], counts[which])
        starts = rows.offsets.take(taken) + np.repeat(fdes["start"][which], counts[which])
        ends = np.repeat(fdes["end"][which], counts[which])
        within = starts < ends
        starts, ends, taken = starts[within], ends[within], taken[within]
        np.minimum(ends[:-1], starts[1:], out=ends[:-1])
        layers.append(builder.layer(starts, ends, rows.rule_indexes.take(taken)))
    return Layer(*map(np.concatenate, zip(*layers, strict=True)))
