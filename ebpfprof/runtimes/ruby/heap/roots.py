"""The roots: what has a name in the program, and what the interpreter holds."""

from collections.abc import Callable, Iterator

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.ruby.heap.blocks import Blocks
from ebpfprof.runtimes.ruby.heap.classes import Classes, Variables
from ebpfprof.runtimes.ruby.heap.frames import (
    SELF,
    Locals,
    Threads,
    block_parts,
    captured_locals,
    code_name,
    local_name,
)
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.reading import TABLE_BUFFERS, TABLE_WORDS, one
from ebpfprof.worker.snapshot.heap import Rank, Roots

CODE = "Ruby's classes and methods"
VM = "the Ruby VM"
SYMBOLS = "Ruby's symbols"
THREADS = "Ruby's threads"
FIBER_LOCALS = "Thread.current[]"
_MOST_TIERS = 48
_METHOD_FROM_BLOCK = 4
_MARK_CHUNK_NEXT = 4000
_MOST_MARK_CHUNKS = 1 << 14


def _group(rank: Rank, name: Callable[[int], str], values: I64) -> Roots:
    return Roots(rank, name, np.arange(len(values)), values)


def _single(rank: Rank, name: str, *values: I64) -> Roots:
    found = np.concatenate([each.reshape(-1) for each in values])
    found = found[(found > 0) & (found % 8 == 0)]
    return Roots(rank, lambda _: name, np.zeros(len(found), np.int64), found)


class ProgramRoots:
    def __init__(self, machine: Machine, classes: Classes) -> None:
        self._machine, self._classes = machine, classes
        self._memory, self._symbols = machine.memory, machine.symbols

    def named(self) -> list[Roots]:
        return [
            self._of_classes(self._classes.constants, "::"),
            self._globals(),
            self._class_variables(),
            *self._top_level(),
            self._methods_from_blocks(),
        ]

    def of_threads(self, threads: Threads) -> list[Roots]:
        """Outer frames come first, or a structure would change its holder whenever a method has
        it as an argument."""
        depths, found = threads.locals()
        roots, tiers = self._of_locals(Rank.THREAD, found), np.minimum(depths, _MOST_TIERS) + 1
        own = {tier: np.flatnonzero(tiers == tier) for tier in np.unique(tiers).tolist()}
        return [
            _single(Rank.THREAD, FIBER_LOCALS, self._machine.reader.items(threads.fiber_locals)[2]),
            *(roots._replace(numbers=n, objects=roots.objects[n], tier=t) for t, n in own.items()),
        ]

    def _of_locals(self, rank: Rank, found: Locals) -> Roots:
        def name(number: int) -> str:
            code, place = int(found.code[number]), int(found.places[number])
            own = "self" if place == SELF else local_name(self._machine, code, place)
            return f"{code_name(self._machine, code)}.{own or '?'}"

        return _group(rank, name, np.where(self._are_plain(found.values), found.values, 0))

    def _are_plain(self, values: I64) -> np.ndarray:
        return self._machine.pages.are_slots(values) & ~np.isin(values, self._classes.permanent)

    def _of_classes(self, found: Variables, separator: str) -> Roots:
        found = Variables(*(column[self._are_plain(found.values)] for column in found))

        def name(number: int) -> str:
            owner = int(found.owners[number])
            own = self._symbols.numbered(int(found.serials[number])) or "(internal)"
            if owner == self._machine.object_class and separator == "::":
                return own
            return f"{self._classes.name(owner) or 'Class'}{separator}{own}"

        return _group(Rank.NAMED, name, found.values)

    def _class_variables(self) -> Roots:
        found = self._classes.of_named
        serials = np.unique(found.serials).tolist()
        own = [each for each in serials if (self._symbols.numbered(each) or "").startswith("@")]
        order = np.flatnonzero(np.isin(found.serials, own))
        order = order[found.serials[order].argsort(kind="stable")]
        return self._of_classes(Variables(*(column[order] for column in found)), ".")

    def _globals(self) -> Roots:
        """A variable holds its value, or the address of a C variable that does."""
        _, serials, entries = self._machine.reader.items(one(self._machine.globals))
        order = serials.argsort()
        data = self._memory.gather(self._memory.gather(entries[order]) + 8)
        values = np.where(self._machine.pages.are_slots(data), data, self._memory.gather(data))
        return _group(
            Rank.NAMED,
            lambda number: self._symbols.numbered(int(serials[order[number]])) or "$?",
            np.where(self._are_plain(values), values, 0),
        )

    def _top_level(self) -> Iterator[Roots]:
        """The main script's locals and its `self` are in TOPLEVEL_BINDING."""
        owners, serials, values = self._classes.constants
        own = np.flatnonzero(owners == self._machine.object_class).tolist()
        named = (n for n in own if self._symbols.numbered(int(serials[n])) == "TOPLEVEL_BINDING")
        if (place := next(named, None)) is not None:
            data = self._memory.word(values[place] + 32)
            main, environment = block_parts(self._machine.reader, one(data))
            yield self._of_locals(Rank.NAMED, captured_locals(self._machine, environment)[1])
            yield _single(Rank.NAMED, "main", main)

    def _methods_from_blocks(self) -> Roots:
        """A method that `define_method` made holds its block's variables."""
        machine, classes = self._machine, self._classes
        owners = np.append(classes.named, self._memory.gather(classes.named + 8))
        wide = machine.layout.variable_width
        tables = self._memory.gather(owners + 24 if wide else classes.extensions(owners) + 16)
        which, serials, entries = machine.reader.items(tables)
        kinds, blocks = machine.reader.structs(self._memory.gather(entries + 16), 2).T
        order = np.flatnonzero(kinds & 0xF == _METHOD_FROM_BLOCK)
        order = order[serials[order].argsort(kind="stable")]

        def name(number: int) -> str:
            singleton, owner = divmod(int(which[order[number]]), len(classes.named))
            method = self._symbols.numbered(int(serials[order[number]]))
            return f"{classes.name(int(classes.named[owner]))}{'#.'[singleton]}{method}"

        return _group(Rank.NAMED, name, blocks[order])


def interpreter_roots(
    machine: Machine, classes: Classes, threads: Threads, blocks: Blocks
) -> list[Roots]:
    """Claims the blocks that point to objects and do not hold them."""
    memory, reader, layout = machine.memory, machine.reader, machine.layout
    space = memory.array(machine.objspace, layout.objspace_words, np.int64)
    finalizers = space[layout.finalizers]
    tables = np.array(
        [
            *(memory.word(machine.objspace_member + 8 * each) for each in layout.weak_tables),
            memory.word(machine.symbol_table + 8),
            machine.generic_ivars,
            *space[layout.object_ids : layout.object_ids + 2],
            finalizers,
        ]
    )
    chunks: set[int] = set()
    for chunk in space[layout.mark_stack : layout.mark_stack + 2].tolist():
        while chunk and chunk not in chunks and len(chunks) < _MOST_MARK_CHUNKS:
            chunks.add(chunk)
            chunk = memory.word(chunk + _MARK_CHUNK_NEXT)
    lists = [machine.vm, machine.objspace, space[layout.pages], *chunks]
    lists.append(machine.transient_heap()[1])
    lists += [space[each] for each in layout.weak_lists]
    buffers = reader.structs(tables, TABLE_WORDS)[:, TABLE_BUFFERS].reshape(-1)
    claimed = np.concatenate([lists, buffers, machine.pages.descriptions])
    claimed, stacks = (each[blocks.claim(each)] for each in (claimed, threads.stacks))
    held = memory.array(machine.vm, layout.vm_words, np.int64), reader.entries(one(finalizers))[2]
    slots = reader.structs(classes.permanent, 20 if layout.variable_width else 5)[:, 1:]
    return [
        # These blocks hold nothing now, so they can come before any stale word finds them.
        _single(Rank.NAMED, VM, claimed),
        _single(Rank.NAMED, THREADS, stacks),
        _single(Rank.NATIVE_GLOBAL, SYMBOLS, memory.array(machine.symbol_table + 8, 3, np.int64)),
        _single(Rank.RUNTIME, THREADS, threads.structures, threads.stack_words()),
        _single(Rank.RUNTIME, CODE, classes.permanent, slots),
        _single(Rank.RUNTIME, VM, tables, space[~machine.pages.are_slots(space)], *held),
    ]
