"""Names the modules' globals, their classes' attributes, and the variables of frames."""

import itertools
from collections import defaultdict

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.cpython.heap import layout as at
from ebpfprof.runtimes.cpython.heap.containers import Entries
from ebpfprof.runtimes.cpython.heap.frames import Frame, Frames
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.types import Kind, role_in
from ebpfprof.runtimes.cpython.heap.words import among, read_words
from ebpfprof.worker.snapshot.heap import Rank, Roots

_FEW_COROUTINES = 8
"""With more calls than this of one function under way, the question is who holds the calls."""
_MOST_COROUTINES = 1024
_MOST_TIERS = 32
_GENERATOR_310 = 88


class Globals:
    """A value that several modules have goes by its name in the one that defined it."""

    def __init__(self, python: Interpreter) -> None:
        self._python = python
        memory, names = python.memory, python.names
        modules = python.containers.entries(np.array([python.modules])).values
        modules = modules[np.sort(np.unique(modules, return_index=True)[1])]
        self._modules = modules = modules[self._kinds(modules) == Kind.MODULE]
        self._dicts = read_words(memory, modules + at.MODULE_DICT)
        entries, count = python.containers.entries(self._dicts), len(modules)
        strings = read_words(memory, modules + at.MODULE_NAME)
        self._name_strings = np.where(strings, strings, names.look_up(entries, count, "__name__"))
        self._titles, self._standing = self._described(names.look_up(entries, count, "__file__"))
        kinds = self._kinds(entries.values)
        self.classes = np.unique(entries.values[kinds == Kind.TYPE])
        self._attributes = python.containers.entries(
            read_words(memory, self.classes + at.TYPE_DICT)
        )
        self._globals = self._defined(entries, kinds)

    def roots(self) -> Roots:
        """The application's come first, then those of installed packages, then the library's."""
        found, attributes, count = self._globals, self._attributes, len(self._modules)
        of_classes = found.values.searchsorted(self.classes)[attributes.owners]
        owners = np.concatenate([np.tile(np.arange(count), 2), found.owners])
        owners = np.append(owners, found.owners[of_classes])
        keys = np.concatenate([np.zeros(2 * count, np.int64), found.keys, found.keys[of_classes]])
        members = np.append(np.zeros(len(keys) - len(of_classes), np.int64), attributes.keys)
        values = np.concatenate([self._modules, self._dicts, found.values, attributes.values])
        # Each value has one root: a module's own, then a global, then a class's attribute.
        chosen = np.sort(np.unique(values, return_index=True)[1])
        chosen = chosen[np.lexsort((owners[chosen], self._standing[owners[chosen]]))]

        def name(number: int) -> str:
            index, names = chosen[number], self._python.names
            steps = [names.identifier(int(each[index])) for each in (keys, members) if each[index]]
            title = self._titles[owners[index]] or "<module>"
            return title + "".join(f".{step}" if step else "[]" for step in steps)

        return Roots(Rank.NAMED, name, np.arange(len(chosen)), values[chosen])

    def code(self) -> Roots:
        """That of the functions and methods. It is much of a small heap, in very many pieces."""
        values = np.append(self._globals.values, self._attributes.values)
        functions = values[self._kinds(values) == Kind.FUNCTION]
        codes = read_words(self._python.memory, functions + at.FUNCTION_CODE)
        return Roots(Rank.NAMED, ["the modules' code"].__getitem__, 0 * codes, codes)

    def title_of(self, globals_: int) -> str:
        """The name of the module that has this dict."""
        found = np.flatnonzero(self._dicts == globals_)
        return self._titles[found[0]] if len(found) else ""

    def _kinds(self, objects: I64) -> I64:
        numbers = self._python.types.of_objects(objects)
        return self._python.types.column("kind")[numbers]

    def _described(self, files: I64) -> tuple[list[str], I64]:
        """Each module's name, and 0 if it is the application's, 1 if installed, 2 if standard."""
        text, kept = self._python.names.text, self._python.target.kept
        keys = list(zip(self._name_strings.tolist(), files.tolist(), strict=True))

        def describe(name: int, file: int) -> tuple[str, int]:
            title = text(name)
            return title, 2 if role_in(title) == Role.BUILTIN else "-packages/" in text(file)

        before = kept.get(Globals, {})
        known = kept[Globals] = {key: before.get(key) or describe(*key) for key in keys}
        return [known[key][0] for key in keys], np.array([known[key][1] for key in keys], np.int64)

    def _ages(self, entries: Entries) -> I64:
        """The order in which the globals were set, as far as that can be told.

        An import moves its module to the end of `sys.modules` when it finishes, so importers come
        later. But what a package had before it got a submodule is older than all of that one.
        """
        numbers = {title: number for number, title in enumerate(self._titles)}
        parents = np.array([numbers.get(title.rpartition(".")[0], -1) for title in self._titles])
        ages = 2 * entries.owners + 1
        ages[entries.owners == numbers.get("__main__")] = 2 * len(self._titles) + 1
        order = self._modules.argsort()
        places = np.flatnonzero(among(entries.values, self._modules[order]))
        children = order[self._modules[order].searchsorted(entries.values[places])]
        own = parents[children] == entries.owners[places]
        firsts = entries.owners.searchsorted(entries.owners[places[own]])
        for first, place, child in zip(firsts, places[own], children[own], strict=True):
            ages[first:place] = np.minimum(ages[first:place], 2 * child)
        return ages

    def _defined(self, entries: Entries, kinds: I64) -> Entries:
        """One entry for each value, in the order of the values."""
        memory, (owners, _, values) = self._python.memory, entries
        at_home = np.zeros(len(values), np.bool_)
        chosen = kinds == Kind.FUNCTION
        homes = read_words(memory, values[chosen] + at.FUNCTION_GLOBALS)
        at_home[chosen] = homes == self._dicts[owners[chosen]]
        chosen = kinds == Kind.TYPE
        homes = self._python.names.look_up(self._attributes, len(self.classes), "__module__")
        homes = homes[self.classes.searchsorted(values[chosen])]
        at_home[chosen] = homes == self._name_strings[owners[chosen]]
        order = np.lexsort((self._ages(entries), ~at_home, values))
        order = order[np.diff(values[order], prepend=0) != 0]
        return Entries(*(column[order] for column in entries))


class Locals:
    """Outer frames last longer than inner ones, so they come first, and paths stay the same."""

    def __init__(self, python: Interpreter, inventory: Inventory, modules: Globals) -> None:
        self._python, self._modules, self._frames = python, modules, Frames(python)
        self._coroutines, self._stacks = self._rare_coroutines(inventory), self._frames.stacks()
        self.rooted = self._coroutines
        """The frames whose variables are held by their roots alone. The way from an event loop to
        a task changes at each of the task's steps."""
        if python.minor == 10:
            running = np.array(list(itertools.chain(*self._stacks)), np.int64)
            plain = read_words(python.memory, running + _GENERATOR_310) == 0
            self.rooted = np.append(self.rooted, running[plain])

    def roots(self) -> list[Roots]:
        read, kept = self._frames.read, self._python.target.kept
        stacks = [list(filter(None, map(read, stack))) for stack in self._stacks]
        waiting = list(filter(None, map(read, self._coroutines.tolist())))
        codes = {frame.code for frames in (waiting, *stacks) for frame in frames}
        lasting = kept[__name__, "lasting"] = codes & kept.get((__name__, "lasting"), codes)
        tiers: defaultdict[int, list[Frame]] = defaultdict(list)
        for frame in waiting:
            tiers[0 if frame.code in lasting else _MOST_TIERS].append(frame)
        for stack in stacks:
            for depth, frame in enumerate(stack, 1):
                tiers[min(depth, _MOST_TIERS) if frame.code in lasting else _MOST_TIERS].append(
                    frame
                )
        return [self._roots(frames, tier) for tier, frames in sorted(tiers.items())]

    def _roots(self, frames: list[Frame], tier: int) -> Roots:
        numbers: dict[tuple[int, int, int], int] = {}
        pairs = [
            (numbers.setdefault((frame.globals, frame.code, name), len(numbers)), value)
            for frame in sorted(frames, key=lambda frame: frame.code)
            for name, value in frame.variables.items()
        ]
        variables, python = list(numbers), self._python

        def name(number: int) -> str:
            globals_, code, variable = variables[number]
            function = python.names.text(python.memory.word(code + python.at["code_name"]))
            steps = self._modules.title_of(globals_), function, "<locals>"
            return ".".join(filter(None, (*steps, python.names.identifier(variable))))

        roots, values = np.array(pairs, np.int64).reshape(-1, 2).T
        return Roots(Rank.THREAD, name, roots, values, tier)

    def _rare_coroutines(self, inventory: Inventory) -> I64:
        frames = self._frames.of_generators(inventory.objects(inventory.of_kind(Kind.COROUTINE)))
        frames = frames[frames != 0]
        codes = read_words(self._python.memory, frames + self._python.at["frame_code"])
        _, places, counts = np.unique(codes, return_inverse=True, return_counts=True)
        return np.extract(counts[places] <= _FEW_COROUTINES, frames)[:_MOST_COROUTINES]
