"""The decoder against a plain interpreter, on generated call frame programs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.worker.unwind import instructions, unwind_table
from ebpfprof.worker.unwind.table import NONE, ROOT, SIGNAL, UNSUPPORTED
from tests.unit.worker.handmade_elf import TEXT, eh_frame, elf_image, in_memory, sleb, uleb
from tests.unit.worker.unwind_stepper import rule_at

SIZE = 400
SAME, UNKNOWN = (Saved.SAME, 0), (Saved.UNKNOWN, 0)
INITIAL = {"register": 7, "offset": 8, "expression": None, 16: (Saved.AT_CFA, -8)}


def table_of(fdes, size):
    with in_memory(elf_image(bytes(size), {".eh_frame": eh_frame(fdes)})) as elf:
        return unwind_table(elf)


def rules_by_byte(table, size):
    rules = rule_at(table, TEXT + np.arange(size))
    return [Rule(*row) for row in rules[list(Rule._fields)].tolist()]


def block(expression):
    return uleb(len(expression)) + expression


def instruction(column, base, count, signed):
    """Every instruction that can be made of these operands, each with its effect."""
    col, at_cfa = uleb(column), Saved.AT_CFA
    through_pointer = bytes([0x70 + base]) + sleb(signed) + b"\x06\x23" + uleb(count)
    return [
        (b"\x00", {}),
        (b"\x2e" + uleb(count), {}),
        (bytes([0x40 + count % 64]), count % 64),
        (bytes([0x41]), 1),
        (bytes([0x02, count % 100]), count % 100),
        (b"\x03" + (count % 300).to_bytes(2, "little"), count % 300),
        (b"\x04" + (count % 50).to_bytes(4, "little"), count % 50),
        (bytes([0x80 + column % 64]) + uleb(count), {column % 64: (at_cfa, -8 * count)}),
        (b"\x05" + col + uleb(count), {column: (at_cfa, -8 * count)}),
        (b"\x11" + col + sleb(signed), {column: (at_cfa, -8 * signed)}),
        (b"\x2f" + col + uleb(count), {column: (at_cfa, 8 * count)}),
        (bytes([0xC0 + column % 64]), {column % 64: INITIAL.get(column % 64, SAME)}),
        (b"\x06" + col, {column: INITIAL.get(column, SAME)}),
        (b"\x07" + col, {column: UNKNOWN}),
        (b"\x08" + col, {column: SAME}),
        (b"\x09" + col + uleb(base), {column: (Saved.IN_REGISTER + base, 0)}),
        (
            b"\x10" + col + block(bytes([0x70 + base]) + sleb(signed)),
            {column: (Saved.AT_REGISTER + base, signed)},
        ),
        (
            b"\x16" + col + block(bytes([0x70 + base]) + sleb(signed)),
            {column: (Saved.IN_REGISTER + base, signed)},
        ),
        (
            b"\x0c" + uleb(base) + uleb(count),
            {"register": base, "offset": count, "expression": None},
        ),
        (
            b"\x12" + uleb(base) + sleb(signed),
            {"register": base, "offset": -8 * signed, "expression": None},
        ),
        (b"\x0d" + uleb(base), {"register": base, "expression": None}),
        (b"\x0e" + uleb(count), {"offset": count}),
        (b"\x13" + sleb(signed), {"offset": -8 * signed}),
        (b"\x0f" + block(through_pointer), {"expression": (base, signed, 1, count)}),
        *[(b"\x0a", "remember"), (b"\x0b", "restore")] * 3,
    ]


PROGRAMS = st.lists(
    st.builds(
        lambda which, *operands: instruction(*operands)[which],
        st.integers(0, len(instruction(0, 0, 0, 0)) - 1),
        st.sampled_from([3, 6, 16, 12, 131]),
        st.integers(0, 15),
        st.integers(0, 5000),
        st.integers(-5000, 5000),
    ),
    max_size=30,
)


def interpret(program):
    state, remembered, rules = dict(INITIAL), [], []
    for _, effect in [*program, (b"", SIZE)]:
        if effect == "remember":
            remembered.append(dict(state))
        elif effect == "restore" and not remembered:
            return [UNSUPPORTED] * SIZE
        elif effect == "restore":
            state = remembered.pop()
        elif isinstance(effect, int):
            rules += [rule_of(state)] * effect
        else:
            state.update(effect)
    return rules[:SIZE]


def rule_of(state):
    if state[16] == UNKNOWN:
        return ROOT
    if state[16] == SAME or abs(state[16][1]) >= 1 << 15:
        return UNSUPPORTED
    cfa = state["expression"] or (state["register"], state["offset"], 0, 0)
    return Rule(RuleKind.CFA, *cfa, *state[16], *state.get(6, SAME), *state.get(3, SAME))


@pytest.mark.parametrize("few_programs", [0, 2])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(programs=st.lists(PROGRAMS, min_size=1, max_size=5), balanced=st.booleans())
def test_generated_programs(few_programs, programs, balanced):
    if balanced:
        programs = [[(b"\x0a", "remember")] * 4 + program for program in programs]
    stride = SIZE + 16
    fdes = [
        (TEXT + number * stride, SIZE, b"".join(code for code, _ in program))
        for number, program in enumerate(programs)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instructions, "FEW_PROGRAMS", few_programs)
        table = table_of(fdes[::-1], stride * len(fdes))
    expected = [rule for program in programs for rule in interpret(program) + [NONE] * 16]
    assert rules_by_byte(table, len(expected)) == expected


@pytest.mark.parametrize(
    ("program", "rule"),
    [
        # OCaml's fiber to its parent, then an offset that must not replace the expression.
        (b"\x0f\x06\x77\x38\x06\x06\x23\x10\x0e\x20", Rule(RuleKind.CFA, 7, 56, 2, 16, 2, -8)),
        (b"\x0f\x04\x77\xa0\x01\x06\x10\x10\x03\x77\xa8\x01", SIGNAL),
        (b"\x0f\x04\x77\xa0\x01\x06", Rule(RuleKind.CFA, 7, 160, 1, 0, 2, -8)),
        (b"\x14\x06\x02", Rule(RuleKind.CFA, 7, 8, 0, 0, 2, -8, Saved.IN_REGISTER + 7, -8)),
        (b"\x0f\x05\x77\x00\x06\x06\x06", UNSUPPORTED),
        (b"\x0c\x11\x08", UNSUPPORTED),
        (b"\x0e\x80\x80\x80\x80\x10", UNSUPPORTED),
        (b"\x3f", UNSUPPORTED),
        (b"\x0e\x80", UNSUPPORTED),
    ],
)
def test_single_rules(program, rule):
    assert rules_by_byte(table_of([(TEXT, 4, program)], 16), 1) == [rule]


def test_three_million_rows():
    functions, rows = 30_000, 100
    program = b"".join(b"\x0e" + uleb(16 + 8 * row) + b"\x41" for row in range(rows))
    fdes = [(TEXT + number * rows, rows, program) for number in range(functions)]
    table = table_of(fdes, functions * rows)
    assert np.array_equal(table.pcs, np.arange(functions * rows + 1))
    offsets = table.rules["cfa_offset"][table.rule_indexes[:-1]]
    assert np.array_equal(offsets, np.tile(16 + 8 * np.arange(rows), functions))


@pytest.mark.parametrize(
    ("offset", "damage"),
    [
        (0, b"\xff\xff\xff\x7f"),
        (0, b"\x55"),
        (0, b"\0"),
        (4, b"\x01"),
        (13, b"\xff"),
        (17, b"\x3f"),
    ],
    ids=["huge length", "long length", "no length", "CIE", "range", "opcode"],
)
def test_a_corrupt_fde_costs_only_itself(offset, damage):
    fdes = [(TEXT + 16 * number, 16, b"\x0e" + uleb(16 + 8 * number)) for number in range(12)]
    section = bytearray(eh_frame(fdes))
    at = len(eh_frame(fdes[:5])) - 4 + offset
    section[at : at + len(damage)] = damage
    with in_memory(elf_image(bytes(1 << 17), {".eh_frame": bytes(section)})) as elf:
        offsets = [rule.cfa_offset for rule in rules_by_byte(unwind_table(elf), 12 * 16)[::16]]
    assert offsets[:5] + offsets[6:] == [16 + 8 * number for number in range(12) if number != 5]
