"""A recording's stacks, frames and names in memory, as flat arrays that grow block by block."""

import numpy as np

from ebpfprof.common.arrays import I64, U8, U32, U64, Bools
from ebpfprof.common.symbols import NameSource
from ebpfprof.recording.array_ops import extended, with_room
from ebpfprof.recording.blocks import unpack_table
from ebpfprof.recording.names import NameColumns
from ebpfprof.recording.schema import MAX_ID, ROOTS, require

MAX_DEPTH = 1 << 16
MAX_INLINED = 1 << 10


def within(values: I64, limit: int) -> bool:
    """Whether all are valid indexes of a sequence that long."""
    return not len(values) or int(values.view(np.uint64).max()) < limit


def known_part(length: int, count: int, total: int | None) -> int:
    """How many of a block's rows were read before. A joined block gives its `total` for this."""
    if total is None:
        return 0
    require(isinstance(total, int) and 0 <= total - count <= length, "a block is out of place")
    return length - (total - count)


class StackTree:
    """The prefix tree. A stack is a node; a root tells how the walk ended, and has no frame."""

    def __init__(self) -> None:
        self.count = ROOTS
        self.parent: U32 = np.arange(ROOTS, dtype=np.uint32)
        self.frame: U32 = np.zeros(ROOTS, np.uint32)
        self.depth: U32 = np.zeros(ROOTS, np.uint32)
        self.root: U8 = np.arange(ROOTS, dtype=np.uint8)

    def extend(self, block: bytes, total: int | None = None) -> int:
        """Add a block of nodes, and give the highest frame id in it."""
        steps_back, frames = unpack_table(block, 2)
        known = known_part(len(frames), self.count, total)
        steps_back, frames = steps_back[known:], frames[known:]
        start, end = self.count, self.count + len(frames)
        parents = np.arange(start, end) - steps_back
        require(within(steps_back - 1, end) and within(parents, end), "a stack has a bad parent")
        require(within(frames, MAX_ID), "a stack has a bad frame")

        # Most nodes follow their parent directly. Only the heads of such chains need a search,
        # which doubles its stride each round until it has left the block.
        is_head = steps_back != 1
        is_head[:1] = True
        heads, chain = np.flatnonzero(is_head), is_head.cumsum() - 1
        along = np.arange(len(frames)) - heads[chain]
        anchor, distance = parents[heads], np.ones(len(heads), np.int64)
        while len(inside := np.flatnonzero(anchor >= start)):
            above = anchor[inside] - start
            distance[inside] += along[above] + distance[chain[above]]
            anchor[inside] = anchor[chain[above]]
        depths = (distance + self.depth[anchor])[chain] + along
        require(within(depths, MAX_DEPTH), "a stack is too deep")

        self.parent = extended(self.parent, start, parents)
        self.frame = extended(self.frame, start, frames)
        self.depth = extended(self.depth, start, depths)
        self.root = extended(self.root, start, self.root[anchor][chain])
        self.count = end
        return int(frames.max(initial=0))

    def contain(self, frames: Bools) -> Bools:
        """For each node, whether its stack has one of the marked frames."""
        found: Bools = frames[self.frame[: self.count]]
        above = self.parent[: self.count]
        for _ in range(int(self.depth.max()).bit_length()):
            found |= found[above]
            above = above[above]
        return found


class FrameTable:
    """By frame id: the module, the address, and a stretch of the symbol columns."""

    def __init__(self) -> None:
        self.module: U32 = np.zeros(1, np.uint32)
        self.address: U64 = np.zeros(1, np.uint64)
        self.first_symbol: U32 = np.zeros(1, np.uint32)
        self.symbol_count: U32 = np.zeros(1, np.uint32)

        # Symbol 0 stands for a frame that has no names yet.
        self.function: U32 = np.zeros(1, np.uint32)
        self.file: U32 = np.zeros(1, np.uint32)
        self.line: U32 = np.zeros(1, np.uint32)
        self.named: Bools = np.zeros(1, np.bool_)
        self.start_line: U32 = np.zeros(1, np.uint32)
        self.full_name: U32 = np.zeros(1, np.uint32)
        self.block_use: U8 = np.zeros(1, np.uint8)
        self._symbols = 1

        self.strings = [""]
        self.sources: dict[int, NameSource] = {}

    def reserve(self, highest_id: int) -> None:
        self.module = with_room(self.module, highest_id + 1)
        self.address = with_room(self.address, highest_id + 1)
        self.first_symbol = with_room(self.first_symbol, highest_id + 1)
        self.symbol_count = with_room(self.symbol_count, highest_id + 1)

    def extend(self, block: bytes) -> None:
        steps, modules, addresses = unpack_table(block, 3)
        ids = steps.cumsum()
        require(within(ids, MAX_ID) and within(modules, MAX_ID), "a frame has a bad id")
        self.reserve(int(ids.max(initial=0)))
        self.module[ids], self.address[ids] = modules, addresses.view(np.uint64)

    def name(self, names: NameColumns, strings: I64) -> None:
        """Replace the names of some frames. `strings` turns the columns' numbers into ours."""
        count, texts = len(names.functions), (names.functions, names.files, names.full_names)
        require(
            len(names.modules) == len(names.sources)
            and len(names.frames) == len(names.lengths)
            and all(len(c) == count for c in (*texts, names.lines, names.named, names.start_lines))
            and len(names.block_uses) == count
            and within(names.sources, len(NameSource))
            and within(names.frames, MAX_ID)
            and within(names.lengths, count + 1)
            and count == names.lengths.sum()
            and all(within(column, len(strings)) for column in texts),
            "a block of names does not add up",
        )
        start, self._symbols = self._symbols, self._symbols + count
        self.function = extended(self.function, start, strings[names.functions])
        self.file = extended(self.file, start, strings[names.files])
        self.line = extended(self.line, start, names.lines)
        self.named = extended(self.named, start, names.named)
        self.start_line = extended(self.start_line, start, names.start_lines)
        self.full_name = extended(self.full_name, start, strings[names.full_names])
        self.block_use = extended(self.block_use, start, names.block_uses)

        self.reserve(int(names.frames.max(initial=0)))
        firsts = start + names.lengths.cumsum() - names.lengths
        self.first_symbol[names.frames] = np.where(names.lengths > 0, firsts, 0)
        self.symbol_count[names.frames] = np.minimum(names.lengths, MAX_INLINED)
        for module, source in zip(names.modules.tolist(), names.sources.tolist(), strict=True):
            self.sources[module] = max(NameSource(source), self.source_of(module))

    def source_of(self, module: int) -> NameSource:
        return self.sources.get(module, NameSource.NONE)

    def add_strings(self, strings: list[str]) -> I64:
        """Returns their numbers. Equal strings may get two, so labels are compared as text."""
        start = len(self.strings)
        self.strings += strings
        return np.arange(start, len(self.strings))
