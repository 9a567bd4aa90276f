"""Runs the programs of many FDEs together.

No instruction is run in turn. A cell of a row is whatever the last instruction that wrote it left
there, which a running maximum finds; an instruction that restores a cell points at an earlier one.
"""

from functools import cache

import numpy as np

from ebpfprof.common.arrays import I64, U8, U16, Bools, Rows, batches
from ebpfprof.worker.elf.encoding import integers, lebs
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.unwind.entries import Entries
from ebpfprof.worker.unwind.instructions import Instructions, Op
from ebpfprof.worker.unwind.sharing import ProgramRows, distinct_programs, lay_out
from ebpfprof.worker.unwind.table import UNSUPPORTED, TableBuilder
from ebpfprof.worker.unwind.translate import HOW_BITS, TRACKED, How, Row, translate

BATCH_BYTES = 1 << 18
"""Programs are run in batches, so that the work arrays stay small and in the processor's cache."""
MAX_PROGRAM = 4 << 20
MAX_DISTINCT = 1 << 18
"""The most distinct rows or expressions in a file. The largest libraries have a few thousand."""
MAX_EXPRESSION = 64

_REGISTER_RULES = {
    Op.OFFSET: How.OFFSET,
    Op.OFFSET_EXTENDED: How.OFFSET,
    Op.OFFSET_EXTENDED_SF: How.OFFSET,
    Op.GNU_NEGATIVE_OFFSET_EXTENDED: How.OFFSET,
    Op.VAL_OFFSET: How.VAL_OFFSET,
    Op.VAL_OFFSET_SF: How.VAL_OFFSET,
    Op.UNDEFINED: How.UNDEFINED,
    Op.SAME_VALUE: How.SAME,
    Op.REGISTER: How.REGISTER,
    Op.EXPRESSION: How.EXPRESSION,
    Op.VAL_EXPRESSION: How.VAL_EXPRESSION,
    Op.RESTORE: How.SAME,
    Op.RESTORE_EXTENDED: How.SAME,
}
_HOW = np.zeros(256, np.int64)
_HOW[list(_REGISTER_RULES)] = list(_REGISTER_RULES.values())
_ADVANCES = {Op.ADVANCE_LOC1: "<u1", Op.ADVANCE_LOC2: "<u2", Op.ADVANCE_LOC4: "<u4"}


def add_cfi(builder: TableBuilder, entries: Entries | None) -> None:
    if entries is None:
        return
    fdes = entries.fdes
    if fdes["program_size"].max(initial=0) > MAX_PROGRAM:
        fdes = fdes[fdes["program_size"] <= MAX_PROGRAM]
    if len(fdes):
        programs, numbers = distinct_programs(entries.data, fdes)
        builder.add(lay_out(builder, _run(builder, entries.data, programs), fdes, numbers))


def _run(builder: TableBuilder, data: U8, programs: Rows) -> ProgramRows:
    expressions: dict[bytes, int] = {}
    known: dict[Row, int] = {}
    parts = []
    sizes = programs["program_size"] + programs["cie_program_size"] + 1
    for which in batches(sizes, BATCH_BYTES):
        batch = _Batch(data, programs[which], expressions)
        starts, lasts = batch.ranges()
        distinct, numbers = _distinct(batch.cells(lasts))
        if max(len(known), len(distinct), len(expressions)) > MAX_DISTINCT:
            raise BadBinary("its call frame information is corrupt")
        texts = list(expressions)
        for row in distinct:
            if row not in known:
                known[row] = builder.index(translate(row, texts))
        indexes: U16 = np.array([known[row] for row in distinct], np.uint16)[numbers]
        owners = batch.owners[lasts]
        indexes[batch.broken[owners]] = builder.index(UNSUPPORTED)
        parts.append((starts, indexes, np.bincount(owners, minlength=len(batch.fdes))))
    return ProgramRows(*map(np.concatenate, zip(*parts, strict=True)))


def _distinct(columns: list[I64]) -> tuple[list[Row], I64]:
    """The distinct rows, and which of them each row is. Sorting hashes is far the fastest way."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes ^ column.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    ordered = np.sort(hashes)
    ordered = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    numbers = ordered.searchsorted(hashes)
    examples = np.empty(len(ordered), np.int64)
    examples[numbers] = np.arange(len(numbers))
    return list(map(Row, *(column[examples].tolist() for column in columns))), numbers


@cache
def _one_of(*ops: Op) -> Bools:
    table = np.zeros(256, bool)
    table[list(ops)] = True
    return table


class _Batch(Instructions):
    def __init__(self, data: U8, fdes: Rows, expressions: dict[bytes, int]) -> None:
        super().__init__(data, fdes)
        self.fdes = fdes
        self.expressions = expressions
        self.restores, self.remembers = self._pair_states()

    def ranges(self) -> tuple[I64, I64]:
        """The start of each row, and the last instruction before its end."""
        opens = self._where(Op.NOP, Op.ADVANCE_LOC, *_ADVANCES)
        ops, at, owners = self.ops[opens], self.offsets[opens], self.owners[opens]
        deltas = (self.code.take(at) & 0x3F).astype(np.int64)
        for op, kind in _ADVANCES.items():
            which = np.flatnonzero(ops == op)
            deltas[which] = integers(self.code, at[which] + 1, kind)
        total = np.cumsum(deltas * self.fdes["code_factor"][owners])
        is_first = ops == Op.NOP
        starts = total + (self.fdes["start"] - total[is_first])[owners]
        ends = self.fdes["end"][owners]
        ends[:-1] = np.where(is_first[1:], ends[:-1], np.minimum(ends[:-1], starts[1:]))
        keep = np.flatnonzero(starts < ends)
        return starts[keep], np.append(opens[1:], len(self.ops))[keep] - 1

    def cells(self, lasts: I64) -> list[I64]:
        """The columns of `Row`, as they are after each of the instructions `lasts`."""
        columns = [self._fill(lasts, *self._cfa_bases()), self._fill(lasts, *self._cfa_offsets())]
        writers = self._where(*_REGISTER_RULES)
        at = self.offsets[writers]
        registers, operands = (self.code.take(at) & 0x3F).astype(np.int64), at + 1
        extended = np.flatnonzero(self.ops[writers] < Op.ADVANCE_LOC)
        registers[extended], operands[extended] = lebs(self.code, operands[extended])
        for register in TRACKED:
            which = np.flatnonzero(registers == register)
            cells = self._register_cells(writers[which], operands[which])
            columns.append(self._fill(lasts, writers[which], cells))
        return columns

    def _where(self, *ops: Op) -> I64:
        return np.flatnonzero(_one_of(*ops).take(self.ops))

    def _is(self, instructions: I64, *ops: Op) -> Bools:
        return _one_of(*ops).take(self.ops[instructions])

    def _pair_states(self) -> tuple[I64, I64]:
        """Each DW_CFA_restore_state, and the DW_CFA_remember_state that it goes back to."""
        both = self._where(Op.REMEMBER_STATE, Op.RESTORE_STATE)
        pops = self.ops[both] == Op.RESTORE_STATE
        # Sorted by depth, a restore comes right after its remember, as with brackets.
        order = np.argsort(np.cumsum(np.where(pops, -1, 1)) + pops, kind="stable")
        both, pops = both[order], pops[order]
        at = np.flatnonzero(pops)
        restores, remembers = both[at], both[at - 1]
        paired = ~pops[at - 1] & (remembers < restores)
        paired &= self.owners[remembers] == self.owners[restores]
        self.broken[self.owners[restores[~paired]]] = True
        return restores[paired], remembers[paired]

    def _cfa_bases(self) -> tuple[I64, I64]:
        writers = self._where(Op.DEF_CFA, Op.DEF_CFA_SF, Op.DEF_CFA_REGISTER, Op.DEF_CFA_EXPRESSION)
        operands = self.offsets[writers] + 1
        cells = lebs(self.code, operands)[0] << HOW_BITS | How.REGISTER
        which = self._is(writers, Op.DEF_CFA_EXPRESSION)
        cells[which] = self._expression_numbers(operands[which]) << HOW_BITS | How.VAL_EXPRESSION
        return writers, cells

    def _cfa_offsets(self) -> tuple[I64, I64]:
        writers = self._where(Op.DEF_CFA, Op.DEF_CFA_SF, Op.DEF_CFA_OFFSET, Op.DEF_CFA_OFFSET_SF)
        operands = self.offsets[writers] + 1
        which = np.flatnonzero(self._is(writers, Op.DEF_CFA, Op.DEF_CFA_SF))
        operands[which] = lebs(self.code, operands[which])[1]
        cells = lebs(self.code, operands)[0]
        which = np.flatnonzero(self._is(writers, Op.DEF_CFA_SF, Op.DEF_CFA_OFFSET_SF))
        factors = self.fdes["data_factor"][self.owners[writers[which]]]
        cells[which] = lebs(self.code, operands[which], signed=True)[0] * factors
        return writers, cells

    def _register_cells(self, writers: I64, operands: I64) -> I64:
        hows = _HOW.take(self.ops[writers])
        arguments = lebs(self.code, operands)[0]
        which = self._is(writers, Op.OFFSET_EXTENDED_SF, Op.VAL_OFFSET_SF)
        arguments[which] = lebs(self.code, operands[which], signed=True)[0]
        arguments[self._is(writers, Op.GNU_NEGATIVE_OFFSET_EXTENDED)] *= -1
        factored = (hows == How.OFFSET) | (hows == How.VAL_OFFSET)
        arguments *= np.where(factored, self.fdes["data_factor"][self.owners[writers]], 1)
        arguments[hows <= How.UNDEFINED] = 0
        which = hows >= How.EXPRESSION
        arguments[which] = self._expression_numbers(operands[which])
        return arguments << HOW_BITS | hows

    def _expression_numbers(self, operands: I64) -> I64:
        sizes, starts = lebs(self.code, operands)
        sizes[(sizes < 0) | (sizes > MAX_EXPRESSION)] = 0
        numbers, code = self.expressions, self.code.data
        found = [
            numbers.setdefault(bytes(code[start : start + size]), len(numbers))
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
        ]
        return np.array(found, np.int64)

    def _fill(self, lasts: I64, writers: I64, cells: I64) -> I64:
        """One column, from the instructions that write it and what they write."""
        if len(writers) == 0:
            return np.zeros(len(lasts), np.int64)
        values = np.zeros(len(self.ops), np.int64)
        values[writers] = cells
        sources = np.zeros(len(self.ops), np.int32)
        for instructions in (self.firsts, writers, self.restores):
            sources[instructions] = instructions
        np.maximum.accumulate(sources, out=sources)

        resets = writers[self._is(writers, Op.RESTORE, Op.RESTORE_EXTENDED)]
        resets = resets[resets > self.initials[self.owners[resets]]]
        copies = np.append(self.restores, resets)
        earlier = sources[np.append(self.remembers, self.initials[self.owners[resets]])]
        links = np.arange(len(self.ops), dtype=np.int32)
        # A copy may be of a copy. Each round halves such chains.
        while not np.array_equal(links[copies], earlier):
            links[copies] = earlier
            earlier = links[earlier]
        values[copies] = values[earlier]
        return values.take(sources.take(lasts))
