"""A running BEAM: its tables of processes and atoms."""

import re
from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools, Rows
from ebpfprof.runtimes.erlang.heap.layout import LAYOUTS, WORD
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

# In ErtsPTab, IndexTable and Atom.
_TABLE, _LIMIT = 0xC0, 0xD0
_ATOM_COUNT, _ATOM_SEGMENTS, _ATOMS_IN_A_SEGMENT = 0x74, 0x78, 1024
_ATOM_LENGTH = 0x18
_LONGEST_ATOM = 200
_MOST_PROCESSES = 1 << 27
_BATCH = 1 << 14
_PID_TAG, _ATOM_TAG = 0x3, 0xB
_PLAIN_ATOM = re.compile(r"[a-z][\w@]*")


def are_atoms(terms: I64) -> Bools:
    flags: Bools = terms & 0x3F == _ATOM_TAG
    return flags


class Vm:
    def __init__(self, target: Target, module: Module) -> None:
        self.memory, self.module = target.memory, module
        self.release = module.binary.runtimes["erlang"].texts[0]
        if not (layout := LAYOUTS.get(self.release or "")):
            known = " and ".join(LAYOUTS)
            raise Unreadable(f"it is Erlang/OTP {self.release}, and ebpfprof knows {known}")
        self.layout = layout
        self._processes = module.address_of("erts_proc") or 0
        self._atoms = module.address_of("erts_atom_table") or 0
        self._names: dict[int, str] = {}
        size = self.memory.word(self._processes + layout.process_size_at)
        if size != layout.process.itemsize or self.atom(1 << 6 | _ATOM_TAG) != "true":
            raise Unreadable("the layout of this build's processes is unknown")

    def atom(self, term: int) -> str:
        """Its text, or nothing if the term is no atom."""
        if term not in self._names:
            memory, number, text = self.memory, term >> 6, b""
            if term & 0x3F == _ATOM_TAG and 0 <= number < memory.u32(self._atoms + _ATOM_COUNT):
                segment, place = divmod(number, _ATOMS_IN_A_SEGMENT)
                entries = memory.word(memory.word(self._atoms + _ATOM_SEGMENTS) + WORD * segment)
                entry = memory.word(entries + WORD * place)
                length, start = memory.unpack("H6xq", entry + _ATOM_LENGTH)
                text = memory.read(start, min(length, _LONGEST_ATOM))
            self._names[term] = text.decode(errors="replace")
        return self._names[term]

    def quoted(self, term: int) -> str:
        text = self.atom(term)
        return text if _PLAIN_ATOM.fullmatch(text) else f"'{text}'"

    def processes(self) -> Iterator[tuple[I64, Rows, int]]:
        """Batches of addresses and of structures, with the number of those that made no sense."""
        memory = self.memory
        table, limit = memory.word(self._processes + _TABLE), memory.u32(self._processes + _LIMIT)
        if not memory.region_at(table) or not 0 < limit <= _MOST_PROCESSES:
            raise Unreadable("its table of processes is damaged")
        pieces = memory.pieces(Spans.of([(table, table + WORD * limit)]))
        slots = np.concatenate([start + WORD * np.flatnonzero(words) for start, words in pieces])
        for first in range(0, len(slots), _BATCH):
            waiting = slots[first : first + _BATCH]
            # One that was ending makes no sense at first, and is gone at the second look.
            for is_last in (False, True):
                addresses = memory.gather(waiting)
                # A process that is starting or exiting is stood in for by a variable.
                listed = (addresses != 0) & ~self.module.spans.holds(addresses)
                waiting, addresses = waiting[listed], addresses[listed]
                rows = memory.gather(addresses, self.layout.process)
                sane = (rows["pid"] & 0xF == _PID_TAG) & (rows["heap_words"] > 0)
                sane &= (rows["heap"] > 0) & (rows["heap"] < rows["heap_end"])
                waiting = waiting[~sane]
                yield addresses[sane], rows[sane], len(waiting) * is_last
