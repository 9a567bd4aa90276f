"""The package variables, and those of lasting goroutines, that point into the heap."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.dwarf import Dwarf
from ebpfprof.runtimes.go.heap.forms import INTERFACE, MOST_WORDS, UNTYPED, Forms
from ebpfprof.runtimes.go.heap.frames import outer_frames
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import pointing_into
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.types import Kind, is_own, package_of
from ebpfprof.worker.snapshot.heap import ELEMENT, Rank
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module

# All that a rank reaches is its own, so the names that say most and change least come first.
OWN_GLOBALS, MAIN_LOCALS, LIBRARY_GLOBALS, GOROUTINES, RUNTIME_GLOBALS = list(Rank)[:5]
_MOST_NAMED = 1 << 14
_MOST_STATIC_DEPTH = 4
_LARGEST_STRUCTURE = 256
"""A larger variable of no known type may well be an array, which is one holder."""
_MOST_FRAME_BYTES = 1 << 16


class Variable(NamedTuple):
    """A word that may point into the heap."""

    name: str
    rank: Rank
    claim: int = UNTYPED
    users: tuple[int, ...] = ()
    """Addresses in the functions that use it, if its type is not known."""


class Variables:
    def __init__(self, program: Program, code: Code, forms: Forms) -> None:
        self._program, self._code, self._forms = program, code, forms
        self._dwarf = Dwarf(program)
        self._sections = {name: program.section(name) for name in ("data", "bss")}
        self._data = Spans.of(self._sections.values())
        self._globals: dict[int, Variable] = {}
        """By address. They are kept, so that a word has the same name in every snapshot."""

    def read_globals(self, module: Module, into: Spans) -> tuple[list[Variable], I64]:
        """Those that point into a heap, and their values."""
        slots, values = self._pointers(into | self._data)
        self._name_globals(module, slots, values)
        static = self._data.holds(values)
        # The compiler puts what `var x = &T{}` points to among the variables, without a name.
        inside: dict[int, Variable] = {}
        for slot in slots[static].tolist():
            if variable := self._globals.get(slot):
                for address, found in self._behind(slot, variable, self._data.holds):
                    inside.setdefault(address, found)
        rest = Variable(f"variables of {module.name}", LIBRARY_GLOBALS)
        named = [(n, inside.get(n) or self._globals.get(n, rest)) for n in slots[~static].tolist()]
        return [self._resolved(*each) for each in named], values[~static]

    def read_locals(self, goroutines: Goroutines, number: int) -> Iterator[tuple[Variable, int]]:
        """Those of a goroutine's outer frames, and their values."""
        memory = self._program.memory
        stack = Spans.of([(goroutines.lows[number], goroutines.highs[number])])
        for function, pc, start, end in outer_frames(self._program, goroutines, number):
            rank = MAIN_LOCALS if function == "main.main" else GOROUTINES
            found: dict[int, Variable] = {}
            for name, held, places in self._dwarf.locals(function):
                pointers = {each.offset: each for each in held.pointers(8 * MOST_WORDS)}
                for place, offset in places.items():
                    if pointer := pointers.get(offset):
                        path = f"{function}.{name}{_outermost(pointer.name)}"
                        found[end + place] = Variable(path, rank, self._forms.claim(pointer.type))
            for slot, variable in list(found.items()):
                for address, inner in self._behind(slot, variable, stack.holds):
                    found.setdefault(address, inner)
            for slot, variable in found.items():
                yield self._resolved(slot, variable), memory.word(slot)
            start = max(start, end - _MOST_FRAME_BYTES)
            for n, value in enumerate(memory.array(start, (end - start) // 8, np.int64).tolist()):
                if value >= 1 << 32 and (slot := start + 8 * n) not in found:
                    name = f"{function}.(local {end - slot:#x})"
                    yield Variable(name, GOROUTINES, users=(pc,)), value

    def _pointers(self, into: Spans) -> tuple[I64, I64]:
        memory, found = self._program.memory, [np.zeros((2, 0), np.int64)]
        for name, (start, end) in self._sections.items():
            mask = self._program.module_word(f"gc{name}mask.bytedata")
            for at, words in memory.pieces(Spans.of([(start, end)])):
                chosen = pointing_into(words, into)
                bits = np.unpackbits(
                    memory.array(mask + (at - start) // 64, len(words) // 8 + 1), bitorder="little"
                )
                chosen = chosen[bits[chosen] == 1]
                found.append(np.array([at + 8 * chosen, words[chosen]]))
        slots, values = np.hstack(found)
        return slots, values

    def _name_globals(self, module: Module, slots: I64, values: I64) -> None:
        """`values` are those of the slots. Some point to other variables."""
        static = self._data.holds(values)
        pointers = dict(zip(values[static].tolist(), slots[static].tolist(), strict=True))
        new = [slot for slot in slots.tolist() if slot not in self._globals]
        slots = np.array(new[: _MOST_NAMED - len(self._globals)], np.int64)
        names, which = module.variables_at(slots)
        described = _at_or_before(np.array(self._dwarf.addresses_of_globals, np.int64), slots)
        starts = np.maximum(
            *(_at_or_before(each, slots) for each in (self._code.used, np.unique(values[static])))
        )
        fields: dict[int, dict[int, Variable]] = {}
        for slot, n, first, start in zip(
            *(c.tolist() for c in (slots, which, described, starts)), strict=True
        ):
            name = "" if "..stmp_" in names[n] else names[n]
            if name and first not in fields:
                fields[first] = self._fields(name, first)
            found = fields.get(first, {}).get(slot)
            if not (name and found and found.name.startswith(name)):
                found = self._untyped(module, slot, name, start, pointers.get(start))
            self._globals[slot] = found

    def _untyped(
        self, module: Module, slot: int, name: str, start: int, pointer: int | None
    ) -> Variable:
        """`start` is the nearest address that is in the code, or in the variable at `pointer`."""
        if name:
            start, pointer = module.address_of(name) or slot, None
        elif pointer:
            name = (names := module.variables_at(np.array([pointer])))[0][names[1][0]]
        users = self._code.users(pointer or start)
        if not name:
            packages = map(package_of, self._program.function_names(users))
            prefix = f"{package}." if (package := min(packages, key=_rank, default="")) else ""
            name = f"{prefix}(variable {(pointer or start) - module.bias:#x})"
        rank = _rank(package_of(name))
        if 0 < slot - start < _LARGEST_STRUCTURE:
            name += f".(field {slot - start:#x})"
        return Variable(name, rank, users=tuple(users.tolist()))

    def _fields(self, name: str, address: int) -> dict[int, Variable]:
        rank = _rank(package_of(name))
        return {
            address + offset: Variable(name + _outermost(path), rank, self._forms.claim(pointer))
            for path, offset, pointer in self._dwarf.type_of_global(address).pointers(
                8 * MOST_WORDS
            )
        }

    def _behind(
        self, slot: int, variable: Variable, is_near: Callable[[I64], np.ndarray], depth: int = 0
    ) -> Iterator[tuple[int, Variable]]:
        """The pointers in what a variable points to, if that is not in the heap but next to it."""
        address, claim = self._program.memory.word(slot), self._resolved(slot, variable).claim
        if claim <= UNTYPED or depth == _MOST_STATIC_DEPTH or not is_near(np.array(address)):
            return
        form = self._forms.all[claim]
        for word, (link, inner) in form.slots.items() if not form.repeats else ():
            found = Variable(variable.name + _outermost(link or ""), variable.rank, inner)
            yield address + 8 * word, found
            if inner != claim and form.type.kind == Kind.STRUCT:
                yield from self._behind(address + 8 * word, found, is_near, depth + 1)

    def _resolved(self, slot: int, variable: Variable) -> Variable:
        if variable.claim != INTERFACE:
            return variable
        return variable._replace(
            claim=self._forms.in_interface(self._program.memory.word(slot - 8))
        )


def _at_or_before(known: I64, addresses: I64) -> I64:
    found: I64 = np.append(known, 0)[known.searchsorted(addresses, "right") - 1]
    return found


def _rank(package: str) -> Rank:
    if package == "runtime":
        return RUNTIME_GLOBALS
    return OWN_GLOBALS if is_own(package) else LIBRARY_GLOBALS


def _outermost(path: str) -> str:
    """All the elements of an array are one holder."""
    return path.partition(ELEMENT)[0]
