"""Reads the names in the program's text: of scripts, functions, variables and properties."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from ebpfprof.runtimes.node.heap.graph import ObjectGraph
from ebpfprof.runtimes.node.heap.layout import SMI_SHIFT, TAG
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.objects import NOWHERE

_LONGEST_NAME = 512
_MOST_SOURCE = 1 << 26
_MOST_PARTS = 64
_MOST_REMEMBERED = 1 << 12
_IDENTIFIER = re.compile(r"#?[^\W\d][\w$]{0,63}|\$[\w$]{0,63}")
_WORD_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$")
# From scope-info.tq and script.tq in src/objects.
_MOST_INLINED_NAMES = 75
_SCRIPT_ID = 8

APPLICATION, PACKAGE, NODE = range(3)


class Script(NamedTuple):
    origin: int
    name: str


class Text:
    """It reads the memory again, so it checks the type of each object that it is led to."""

    def __init__(self, memory: Memory, graph: ObjectGraph, in_source: dict[str, bool]) -> None:
        """`in_source` lasts from one snapshot to the next."""
        self._memory, self._graph, self._layout = memory, graph, graph.layout
        self._in_source = in_source
        self._scripts: dict[int, Script] = {}

    def slot(self, pointer: int, slot: int) -> int:
        return self._memory.word(pointer - TAG + 8 * slot)

    def kind(self, pointer: int) -> int:
        """The instance type, or -1."""
        if pointer & 7 != TAG or (own := self.slot(pointer, 0)) & 7 != TAG:
            return -1
        return self._memory.u32(own - TAG + 12) & 0xFFFF

    def string(self, pointer: int) -> str:
        """Empty for anything else."""
        return "".join(self._parts(pointer, _LONGEST_NAME))[:_LONGEST_NAME]

    def property_name(self, pointer: int) -> str | None:
        """None unless a script has the name in it: a key that is computed may be data."""
        if self.kind(pointer) == self._layout.type("SYMBOL"):
            pointer = self.slot(pointer, self._layout.slot("Symbol.name"))
        if not _IDENTIFIER.fullmatch(name := self.string(pointer)):
            return None
        if name not in self._in_source:
            if len(self._in_source) > _MOST_REMEMBERED:
                self._in_source.clear()
            self._in_source[name] = any(_has_word(each, name.encode()) for each in self._sources)
        return name if self._in_source[name] else None

    def script(self, script: int) -> Script:
        """Of an object of the graph."""
        if script == NOWHERE:
            return Script(NODE, "")
        if script not in self._scripts:
            address = int(self._graph.addresses[script])
            path = self.string(self.slot(address, self._layout.slot("Script.name")))
            self._scripts[script] = script_named(path)
        return self._scripts[script]

    def script_ids(self, scripts: np.ndarray) -> np.ndarray:
        """They count up in the order of loading."""
        ids = self._memory.gather(self._graph.addresses[scripts] - TAG + 8 * _SCRIPT_ID)
        return np.asarray(ids >> SMI_SHIFT)

    def function_name(self, shared: int) -> str:
        """Of a SharedFunctionInfo of the graph."""
        slot = self._layout.slot("SharedFunctionInfo.name_or_scope_info")
        name = self.slot(int(self._graph.addresses[shared]), slot)
        return self.string(name) or self.scope_name(name)

    def scope_name(self, scope: int) -> str:
        """The name of the function whose ScopeInfo it is, or else the one that V8 has inferred."""
        if not (found := self._locals(scope)):
            return ""
        first, count = found
        after = first + count + (count if count < _MOST_INLINED_NAMES else 1)
        # Past a short ScopeInfo lies the next object, which starts with a pointer to its map.
        for word in self._memory.unpack("<4q", scope - TAG + 8 * after):
            if (name := self.string(word)) or self.kind(word) == self._layout.type("MAP"):
                return name
        return ""

    def variable(self, context: int, slot: int) -> str:
        """The name of what a context of the graph has in the slot. Empty if that is no variable."""
        graph = self._graph
        scope = int(graph.addresses[graph.child(context, SCOPE_SLOT)])
        if not (found := self._locals(scope)):
            return ""
        first, count = found
        spare = int(graph.sizes[context]) // 8 - FIRST_VARIABLE - count
        # The slot of an extension comes before the variables, that of a function's own name after.
        if spare > 0 and (spare > 1 or not self._is_plain_function(context, scope)):
            slot -= 1
        if not 0 <= (index := slot - FIRST_VARIABLE) < count:
            return ""
        if count < _MOST_INLINED_NAMES:
            return self.string(self.slot(scope, first + index))
        table = self.table(self.slot(scope, first))
        places = np.flatnonzero(table[6::2] == index << SMI_SHIFT)
        return next(filter(None, map(self.string, table[5::2][places[:4]].tolist())), "")

    def table(self, pointer: int) -> np.ndarray:
        """All slots of a FixedArray or a hash table."""
        length = self.slot(pointer, 1) >> SMI_SHIFT
        return self._memory.array(pointer - TAG, 2 + max(0, min(length, 1 << 16)), np.int64)

    def _is_plain_function(self, context: int, scope: int) -> bool:
        flags = self.slot(scope, 1)
        calls_eval = (flags | flags >> SMI_SHIFT) & 1 << 4
        return (
            self._graph.kinds[context] == self._layout.type("FUNCTION_CONTEXT") and not calls_eval
        )

    def _locals(self, scope: int) -> tuple[int, int] | None:
        """The slot of the first name in a ScopeInfo, and the number of variables in the context."""
        layout = self._layout
        if self.kind(scope) != layout.type("SCOPE_INFO"):
            return None
        first = 1 + layout["scopeinfo_idx_first_vars"]
        count = self.slot(scope, 1 + layout["scopeinfo_idx_ncontextlocals"]) >> SMI_SHIFT
        # In newer versions a module's count of exported variables comes first.
        return first + (count > 0 and not self.slot(scope, first) & TAG), count

    def _parts(self, pointer: int, limit: int) -> Iterator[str]:
        layout, memory, waiting = self._layout, self._memory, [(pointer, 0, limit)]
        for _ in range(_MOST_PARTS):
            if not waiting:
                return
            pointer, skipped, most = waiting.pop()
            if not 0 <= (kind := self.kind(pointer)) < layout["FirstNonstringType"]:
                continue
            length, first, second = memory.unpack("<12xiqq", pointer - TAG)
            length, form = (
                max(0, min(length - skipped, most)),
                kind & layout["StringRepresentationMask"],
            )
            if form == layout["ConsStringTag"]:
                waiting += [(second, 0, length), (first, skipped, length)]
            elif form == layout["SlicedStringTag"]:
                waiting.append((first, max(0, second >> SMI_SHIFT), length))
            elif form == layout["ThinStringTag"]:
                waiting.append((first, skipped, length))
            else:
                data = second if form == layout["ExternalStringTag"] else pointer - TAG + 16
                width = 1 if kind & layout["StringEncodingMask"] else 2
                encoded = memory.read(data + width * skipped, width * length)
                yield encoded.decode("latin-1" if width == 1 else "utf-16-le", "replace")

    @cached_property
    def _sources(self) -> list[bytes]:
        graph, sources, room = self._graph, [], _MOST_SOURCE
        texts = graph.field(graph.of_kind("SCRIPT"), self._layout.slot("Script.source"))
        for pointer in graph.addresses[np.unique(texts[texts != NOWHERE])].tolist():
            if room > 0:
                sources.append("".join(self._parts(pointer, room)).encode(errors="replace"))
                room -= len(sources[-1])
        return sources


SCOPE_SLOT, PREVIOUS_SLOT, FIRST_VARIABLE = 2, 3, 4
"""Of a context."""


def script_named(path: str) -> Script:
    """Its file's name, with as much of the path as it takes to know it."""
    if path.startswith("node:") or not path:
        return Script(NODE, path)
    if path.startswith("data:"):
        return Script(APPLICATION, "data")
    path = unquote(path.partition("?")[0]) if "://" in path else path
    if "/node_modules/" in path:
        return Script(PACKAGE, path.rpartition("/node_modules/")[2])
    parts = path.split("/")
    return Script(APPLICATION, "/".join(parts[-2 if parts[-1].startswith("index.") else -1 :]))


def _has_word(source: bytes, word: bytes) -> bool:
    start = -1
    while (start := source.find(word, start + 1)) >= 0:
        around = source[start - 1 : start] + source[start + len(word) : start + len(word) + 1]
        if _WORD_BYTES.isdisjoint(around):
            return True
    return False
