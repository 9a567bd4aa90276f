"""Cuts an unwind table into the pages that bpf/unwind/tables.h searches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ebpfprof.common.arrays import U16, U32
from ebpfprof.common.unwind_rules import Rule, UnwindTable

_NO_PC = 0xFFFFFFFF


def to_pages(
    table: UnwindTable, page: np.dtype[Any], first_rule_page: int
) -> Iterator[tuple[int, bytes]]:
    """Page numbers and contents. Raises ValueError for a table that is too large or malformed."""
    given, (per_page,) = table.rules, page["rules"].shape
    rules = np.zeros(len(given), page["rules"].base)
    for member in Rule._fields:
        rules[member] = given[member]
    for index, at in enumerate(range(0, len(rules), per_page)):
        yield first_rule_page + index, rules[at : at + per_page].tobytes()

    fanout = page["rows"]["pcs"].shape[0]
    pcs, values = table.pcs, table.rule_indexes
    if len(pcs) != len(values) or len(pcs) > fanout * (first_rule_page - 1024):
        raise ValueError("its unwind table is too large")
    first, height = 1, 0
    while len(pcs) > fanout:
        numbers = range(first, first - (-len(pcs) // fanout))
        for number, at in zip(numbers, range(0, len(pcs), fanout), strict=True):
            yield number, _row_page(page, pcs[at : at + fanout], values[at : at + fanout], height)
        pcs, values = pcs[::fanout], np.array(numbers, np.uint16)
        first, height = numbers.stop, height + 1
    yield 0, _row_page(page, pcs, values, height, table.origin)


def _row_page(page: np.dtype[Any], pcs: U32, values: U16, height: int, origin: int = 0) -> bytes:
    rows = np.zeros(1, page["rows"])[0]
    rows["pcs"][: len(pcs)] = pcs
    rows["pcs"][len(pcs) :] = _NO_PC
    rows["values"][: len(values)] = values
    rows["height"], rows["origin"] = height, origin
    return bytes(rows.tobytes())
