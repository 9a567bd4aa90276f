"""Classes and modules: their names, their constants and their variables."""

import re
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.ruby.heap.layout import KIND_MASK, SHAPE_SHIFT, TOO_COMPLEX, Kind
from ebpfprof.runtimes.ruby.heap.machine import Machine
from ebpfprof.runtimes.ruby.heap.reading import NOTHING, low_half, one
from ebpfprof.runtimes.ruby.heap.symbols import SCOPE_BITS

_DEEPEST_NESTING = 32
_MOST_SHAPE_STEPS = 1 << 12
_SHAPE_BYTES, _SHAPE_IVAR = 40, 1
_MOST_SHAPES = 1 << 19
_CLASSPATH = 152
_EMBEDDED_EXTENSION = 32
_STANDARD_FILE = re.compile(r"^<internal:|/ruby/\d+\.\d+\.\d+/(?!gems/)")


class Variables(NamedTuple):
    owners: I64
    serials: I64
    """Of their IDs."""
    values: I64


class Classes:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._memory, self._layout = machine, machine.memory, machine.layout
        self.shape_ivars = cache(self._shape_ivars)
        self._definitions: dict[int, tuple[int, int]] = {}
        """By class: the line and the file of its constant."""
        self._is_standard_file = cache(self._standard_file)
        self.named = one(machine.object_class)
        """Those that a chain of constants leads to, in ascending order."""
        self.constants = self._walk()
        """Of these, without the ones that stand for classes."""

    def extensions(self, classes: I64) -> I64:
        """The address of each one's rb_classext_t."""
        if self._layout.variable_width:
            return classes + _EMBEDDED_EXTENSION
        return self._memory.gather(classes + 24)

    def are_classes(self, values: I64) -> Bools:
        found = self._machine.pages.are_slots(values)
        kinds = self._memory.gather(values[found]) & KIND_MASK
        found[found] = (kinds == Kind.CLASS) | (kinds == Kind.MODULE)
        return found

    @cached_property
    def permanent(self) -> I64:
        """The named ones and their singleton classes, in ascending order."""
        return np.union1d(self.named, self._memory.gather(self.named + 8))

    @cached_property
    def of_named(self) -> Variables:
        return self.variables(self.named)

    def variables(self, classes: I64) -> Variables:
        """Their instance variables and class variables, and the interpreter's hidden ones."""
        reader = self._machine.reader
        tables = self._memory.gather(self.extensions(classes) + 8 * self._layout.ivars)
        shapes = np.full(len(classes), TOO_COMPLEX)
        if self._layout.variable_width:
            shapes = low_half(self._memory.gather(classes) >> SHAPE_SHIFT)
        which, keys, values = reader.entries(np.where(shapes == TOO_COMPLEX, tables, 0))
        serials = [self.shape_ivars(shape) for shape in shapes.tolist()]
        counts = np.array(list(map(len, serials)), np.int64)
        owners, places, more = reader.values(tables, counts)
        firsts = counts.cumsum() - counts
        return Variables(
            classes[np.append(which, owners)],
            np.concatenate(
                [keys >> SCOPE_BITS, np.concatenate([NOTHING, *serials])[firsts[owners] + places]]
            ),
            np.append(values, more),
        )

    def paths(self, classes: I64) -> I64:
        """The String with each one's name, or zero. `classes` are in ascending order."""
        if self._layout.variable_width:
            paths = self._memory.gather(classes + _CLASSPATH)
            return np.where(self._machine.pages.are_slots(paths), paths, 0)
        paths, others = np.zeros(len(classes), np.int64), np.setdiff1d(classes, self.named)
        for found in [self.of_named, *([self.variables(others)] if len(others) else [])]:
            own = np.flatnonzero(found.serials == self._classpath_serial)
            own = own[np.isin(found.owners[own], classes)]
            paths[classes.searchsorted(found.owners[own])] = found.values[own]
        return paths

    def name(self, of: int) -> str | None:
        return self._machine.symbols.text(int(self.paths(one(of))[0]))

    def is_standard(self, of: int) -> bool:
        """A class that was defined in C has no line."""
        line, file = self._definitions.get(of, (1, 0))
        return not line or self._is_standard_file(file)

    def _standard_file(self, file: int) -> bool:
        return bool(_STANDARD_FILE.search(self._machine.symbols.text(file) or ""))

    @cached_property
    def _classpath_serial(self) -> int:
        serials = np.unique(self.of_named.serials).tolist()
        return next((n for n in serials if self._machine.symbols.numbered(n) == "__classpath__"), 0)

    def _walk(self) -> Variables:
        reader, level, found = self._machine.reader, self.named, []
        for _ in range(_DEEPEST_NESTING):
            tables = self._memory.gather(self.extensions(level) + 8 * self._layout.constants)
            which, serials, entries = reader.items(tables)
            order = serials.argsort(kind="stable")
            owners, serials = level[which[order]], serials[order]
            lines, values, files = reader.structs(entries[order], 3).T
            classes = self.are_classes(values)
            found.append((owners[~classes], serials[~classes], values[~classes]))
            for value, line, file in np.column_stack([values, lines >> 32, files])[
                classes
            ].tolist():
                self._definitions.setdefault(value, (line, file))
            if not len(level := np.setdiff1d(values[classes], self.named)):
                break
            self.named = np.union1d(self.named, level)
        return Variables(*map(np.concatenate, zip(*found, strict=True)))

    def _shape_ivars(self, shape: int) -> I64:
        """The serial numbers of a shape's instance variables, in the order of their values."""
        serials = []
        for _ in range(_MOST_SHAPE_STEPS):
            if not TOO_COMPLEX < shape < _MOST_SHAPES:
                break
            address = self._machine.shapes + _SHAPE_BYTES * shape
            name, kind, shape = self._memory.unpack("8xq8xB3xI", address)
            if kind == _SHAPE_IVAR:
                serials.append(name >> SCOPE_BITS)
        return np.array(serials[::-1], np.int64)
