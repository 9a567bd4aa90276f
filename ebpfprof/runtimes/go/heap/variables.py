"""The package variables, and those of lasting goroutines, that point into the heap."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.dwarf import Dwarf
from ebpfprof.runtimes.go.heap.forms import INTERFACE, MOST_WORDS, UNTYPED, Forms
from ebpfprof.runtimes.go.heap.frames import Frame, Frames
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import pointing_into
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.roots import Pointers, Tier, Variable
from ebpfprof.runtimes.go.heap.types import is_own, package_of
from ebpfprof.worker.snapshot.heap import ELEMENT
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module

_MOST_NAMED = 1 << 16
_MOST_STATIC_DEPTH = 4
_MOST_STATIC_WORDS = 1 << 14
_LARGEST_STRUCTURE = 256
"""A larger variable of no known type may well be an array, which is one holder."""
_FAR = 1 << 13
"""All the words that lie further into a variable count as one."""
_MOST_FRAME_BYTES = 1 << 13
_STATIC = "..stmp_"
"""In the compiler's name for what `var x = &T{}` points to, which lies among the variables."""


class Variables:
    def __init__(self, program: Program, code: Code, forms: Forms, frames: Frames) -> None:
        self._program, self._code, self._forms, self._frames = program, code, forms, frames
        self._dwarf = Dwarf(program)
        self._sections = {name: program.section(name) for name in ("data", "bss")}
        self._data = Spans.of(self._sections.values())
        self._starts = np.union1d(code.used[self._data.holds(code.used)], self._dwarf.addresses)
        """Where a variable or one of its fields is known to begin."""
        self._globals: dict[int, Variable] = {}
        """By address. They are kept, so that a word has the same name in every snapshot."""
        self._room = 0

    def read(self, module: Module, goroutines: Goroutines, into: Spans) -> Pointers:
        """The `g` structures are left to their goroutines."""
        self._room = _MOST_STATIC_WORDS
        variables, which, values = self._read_globals(module, into)
        found = [
            each
            for number in goroutines.lasting().tolist()
            for frame in self._frames.outermost(goroutines, number)
            for each in self._read_locals(frame, goroutines.stack(number))
        ]
        which = np.append(which, len(variables) + np.arange(len(found)))
        values = np.append(values, np.array([value for _, value in found], np.int64))
        wanted = into.holds(values) & ~np.isin(values, goroutines.everyone)
        return Pointers([*variables, *(each for each, _ in found)], which[wanted], values[wanted])

    def _read_globals(self, module: Module, into: Spans) -> Pointers:
        slots, values = self._pointers(into | self._data)
        static = self._data.holds(values)
        pointers = dict(zip(values[static].tolist(), slots[static].tolist(), strict=True))
        starts = _at_or_before(np.union1d(self._starts, values[static]), slots)
        places, firsts, which = np.unique(np.minimum(slots, starts + _FAR), True, True)
        self._name_globals(module, places, starts[firsts], pointers)
        inside: dict[int, Variable] = {}
        for slot in pointers.values():
            if variable := self._globals.get(slot):
                for address, inner in self._behind(slot, variable, self._data):
                    inside.setdefault(address, inner)
        rest = Variable(f"variables of {module.name}", Tier.LIBRARY_GLOBALS)
        named = ((n, inside.get(n) or self._globals.get(n, rest)) for n in places.tolist())
        return Pointers([self._resolved(*each) for each in named], which, values)

    def _read_locals(self, frame: Frame, stack: Spans) -> Iterator[tuple[Variable, int]]:
        """With their values."""
        memory, function, end = self._program.memory, frame.call.function, frame.end
        tier = Tier.MAIN_LOCALS if function == "main.main" else Tier.GOROUTINES
        found: dict[int, Variable] = {}
        for name, held, places in self._dwarf.locals(function):
            pointers = {each.offset: each for each in held.pointers(_MOST_FRAME_BYTES)}
            for place, offset in places.items():
                if pointer := pointers.get(offset):
                    path = f"{function}.{name}{_outermost(pointer.name)}"
                    found[end + place] = Variable(path, tier, self._forms.claim(pointer.type))
        for slot, variable in list(found.items()):
            for address, inner in self._behind(slot, variable, stack):
                found.setdefault(address, inner)
        live = np.arange(frame.call.size // 8) if frame.call.live is None else frame.call.live
        slots = frame.start + 8 * live[-_MOST_FRAME_BYTES // 8 :]
        for slot, value in zip(slots.tolist(), memory.gather(slots).tolist(), strict=True):
            if slot in found:
                yield self._resolved(slot, found[slot]), value
            elif value >= 1 << 32:
                name = f"{function}.(local {slot - end:+#x})"
                yield Variable(name, Tier.GOROUTINES, users=(frame.pc,)), value

    def _pointers(self, into: Spans) -> tuple[I64, I64]:
        memory, found = self._program.memory, [np.zeros((2, 0), np.int64)]
        for name, (start, end) in self._sections.items():
            mask = self._program.module_word(f"gc{name}mask.bytedata")
            for at, words in memory.pieces(Spans.of([(start, end)])):
                chosen = pointing_into(words, into)
                bits = memory.array(mask + (at - start) // 64, len(words) // 8 + 1)
                chosen = chosen[bits[chosen >> 3] >> (chosen & 7) & 1 == 1]
                found.append(np.array([at + 8 * chosen, words[chosen]]))
        slots, values = np.hstack(found)
        return slots, values

    def _name_globals(
        self, module: Module, slots: I64, starts: I64, pointers: dict[int, int]
    ) -> None:
        """`pointers` has the variable that points to each static value."""
        new = [n for n, slot in enumerate(slots.tolist()) if slot not in self._globals]
        new = new[: _MOST_NAMED - len(self._globals)]
        slots, starts = slots[new], starts[new]
        names, which = module.variables_at(slots)
        columns = slots, starts, which, _at_or_before(self._dwarf.addresses, slots)
        fields: dict[tuple[str, int], dict[int, Variable]] = {}
        for slot, start, n, first in zip(*(each.tolist() for each in columns), strict=True):
            name = "" if _STATIC in names[n] else names[n]
            if (name, first) not in fields:
                fields[name, first] = self._fields(name, first) if name else {}
            if not (found := fields[name, first].get(slot)):
                found = self._untyped(module, slot, name, start, pointers.get(start))
            self._globals[slot] = found._replace(claim=UNTYPED) if slot - start == _FAR else found

    def _fields(self, name: str, address: int) -> dict[int, Variable]:
        pointers = self._dwarf.type_of_global(address).pointers(8 * MOST_WORDS)
        tier = _tier(package_of(name))
        return {
            address + offset: Variable(name + _outermost(path), tier, self._forms.claim(pointer))
            for path, offset, pointer in pointers
        }

    def _untyped(
        self, module: Module, slot: int, name: str, start: int, pointer: int | None
    ) -> Variable:
        if name:
            start, pointer = module.address_of(name) or slot, None
        elif pointer:
            names, (number,) = module.variables_at(np.array([pointer]))
            name = names[number]
        users, tier = self._code.users(pointer or start), _tier(package_of(name))
        if not name:
            packages = map(package_of, self._program.function_names(users))
            package = min(packages, key=_tier, default="")
            name = f"{package}.(variable {(pointer or start) - module.bias:#x})".removeprefix(".")
            tier = max(_tier(package), Tier.SERVICES)
        if 0 < slot - start < _LARGEST_STRUCTURE:
            name += f".(field {slot - start:#x})"
        return Variable(name, tier, users=tuple(users.tolist()))

    def _behind(
        self, slot: int, variable: Variable, near: Spans, depth: int = 0
    ) -> Iterator[tuple[int, Variable]]:
        """The pointers in what a variable points to, if that is not in the heap but next to it."""
        claim = self._resolved(slot, variable).claim
        if claim <= UNTYPED or depth == _MOST_STATIC_DEPTH or self._room <= 0:
            return
        address, form = self._program.memory.word(slot), self._forms.all[claim]
        if form.repeats or not near.holds(np.array(address)):
            return
        self._room -= len(form.slots)
        for word, (link, inner) in form.slots.items():
            found = Variable(variable.name + _outermost(link or ""), variable.tier, inner)
            yield address + 8 * word, found
            if inner != claim:
                yield from self._behind(address + 8 * word, found, near, depth + 1)

    def _resolved(self, slot: int, variable: Variable) -> Variable:
        if variable.claim != INTERFACE:
            return variable
        tag = self._program.memory.word(slot - 8)
        return variable._replace(claim=self._forms.in_interface(tag))


def _at_or_before(known: I64, addresses: I64) -> I64:
    """The nearest of the known addresses, or else each address itself."""
    places = known.searchsorted(addresses, "right") - 1
    return np.where(places >= 0, np.append(known, 0)[places], addresses)


def _tier(package: str) -> Tier:
    if package == "runtime":
        return Tier.RUNTIME_GLOBALS
    return Tier.OWN_GLOBALS if is_own(package) else Tier.LIBRARY_GLOBALS


def _outermost(path: str) -> str:
    """All the elements of an array are one holder."""
    return path.partition(ELEMENT)[0]
