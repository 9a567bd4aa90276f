"""Lists the blocks that pymalloc has handed out. Objects/obmalloc.c describes its structures."""

from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, Bools, Rows, ranges
from ebpfprof.runtimes.cpython.heap.words import NOTHING, Blocks, could_point
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target

_ARENA_BYTES, _POOL_BYTES, _ALIGNMENT, _SIZE_CLASSES = 1 << 20, 1 << 14, 16, 32
_POOLS = _ARENA_BYTES // _POOL_BYTES
_POOL_WORDS = _POOL_BYTES // 8
_FIRST_ARENAS, _MOST_ARENAS = 16, 1 << 20
_ARENAS_AT_ONCE = 2
_ARENA = np.dtype(
    [
        *(("address", "i8"), ("unused_from", "i8"), ("free_pools", "u4"), ("pools", "u4")),
        *(("first_free", "i8"), ("next", "i8"), ("previous", "i8")),
    ]
)
_POOL = np.dtype(
    [
        *(("used", "u4"), ("padding", "u4"), ("first_free", "i8"), ("next", "i8")),
        *(("previous", "i8"), ("arena", "u4"), ("size_class", "u4")),
        *(("unused_from", "u4"), ("last_offset", "u4")),
    ]
)


class Pools:
    def __init__(self, target: Target, module: Module) -> None:
        self._target, self._memory = target, target.memory
        self.table = self._find_table(module)
        arenas = self._read_arenas(self.table)
        self._arenas = arenas
        self.spans = Spans(arenas["address"], arenas["address"] + _ARENA_BYTES)

    def blocks(self) -> Iterator[Blocks]:
        """In ascending order."""
        doubtful = [NOTHING]
        for first in range(0, len(self._arenas), _ARENAS_AT_ONCE):
            arenas = self._arenas[first : first + _ARENAS_AT_ONCE]
            starts = _first_pool(arenas)
            counts = (arenas["unused_from"] - starts) // _POOL_BYTES
            blocks, damaged = self._read_pools(starts, counts)
            doubtful.append(damaged)
            yield blocks
        # A pool that changed while it was read is in order the next time.
        again = np.concatenate(doubtful)
        parts = (again[at : at + _POOLS] for at in range(0, len(again), _POOLS))
        if count := sum(len(self._read_pools(part, np.ones_like(part))[1]) for part in parts):
            self._target.problems.append(
                f"{count:,} of CPython's memory pools are damaged, so objects may be missing."
            )

    def _find_table(self, module: Module) -> int:
        """The variable that points to the arenas has no symbol, so it is known by its value."""
        memory, kept = self._memory, self._target.kept
        if len(table := self._tables_among(memory.gather(kept.get(__name__, NOTHING)))):
            return int(table[0])
        variables = module.spans & memory.residency.anonymous
        for address, words in memory.pieces(variables):
            outside = could_point(words) & ~module.spans.holds(words)
            if len(table := self._tables_among(np.unique(words[outside]))):
                kept[__name__] = address + 8 * np.flatnonzero(words == table[0])
                return int(table[0])
        return 0

    def _tables_among(self, pointers: I64) -> I64:
        arenas = self._memory.gather(pointers, _ARENA)
        return pointers[self._in_use(arenas, np.zeros(len(arenas), np.int64))]

    def _read_arenas(self, table: int) -> Rows:
        """The table's length doubles. Its unused entries are linked to each other."""
        found, first, end = [np.zeros(0, _ARENA)], 0, _FIRST_ARENAS
        while table and end <= _MOST_ARENAS:
            arenas = self._memory.array(table + first * _ARENA.itemsize, end - first, _ARENA)
            found.append(arenas[self._in_use(arenas, np.arange(first, end))])
            linked = (arenas["next"] > table) & (arenas["next"] < table + end * _ARENA.itemsize)
            if not (len(found[-1]) or linked.any()):
                break
            first, end = end, 2 * end
        arenas = np.concatenate(found)
        arenas = arenas[arenas["address"].argsort()]
        return arenas[np.diff(arenas["address"], prepend=0) >= _ARENA_BYTES]

    def _in_use(self, arenas: Rows, numbers: I64) -> Bools:
        """An arena's pools know its number."""
        starts = _first_pool(arenas)
        carved = arenas["unused_from"] - starts
        shaped: Bools = (
            could_point(arenas["address"])
            & (arenas["pools"] == _POOLS - (starts != arenas["address"]))
            & (carved > 0)
            & (carved <= arenas["pools"].astype(np.int64) * _POOL_BYTES)
            & (carved % _POOL_BYTES == 0)
        )
        ends = np.stack([starts, arenas["unused_from"] - _POOL_BYTES])[:, shaped]
        pools = self._memory.gather(ends.ravel(), _POOL).reshape(2, -1)
        shaped[shaped] = (_well_formed(pools) & (pools["arena"] == numbers[shaped])).any(axis=0)
        return shaped

    def _read_pools(self, starts: I64, counts: I64) -> tuple[Blocks, I64]:
        """Reads runs of pools. Also returns the addresses of those that make no sense."""
        words = np.zeros(int(counts.sum()) * _POOL_WORDS, np.int64)
        for start, count, after in zip(starts, counts, counts.cumsum(), strict=True):
            self._memory.read_into(
                words[(after - count) * _POOL_WORDS : after * _POOL_WORDS], start
            )
        addresses = ranges(starts // _POOL_BYTES, counts) * _POOL_BYTES
        pools = np.ndarray(len(addresses), _POOL, words.data, strides=(_POOL_BYTES,))
        sound = _well_formed(pools)
        sizes = (pools["size_class"].astype(np.int64) + 1) * _ALIGNMENT
        carved = (pools["unused_from"].astype(np.int64) - _POOL.itemsize) // sizes
        carved[~sound | (pools["used"] == 0)] = 0
        of_blocks = np.arange(len(pools)).repeat(carved)
        offsets = _POOL.itemsize + ranges(0 * carved, carved) * sizes[of_blocks]
        places = of_blocks * _POOL_WORDS + (offsets >> 3)

        def block_at(pointers: I64, pool: I64) -> I64:
            """The index of each, or the number of blocks if it is none of that pool."""
            number, rest = np.divmod(pointers - addresses[pool] - _POOL.itemsize, sizes[pool])
            inside = (rest == 0) & (number >= 0) & (number < carved[pool])
            return np.where(inside, (carved.cumsum() - carved)[pool] + number, len(places))

        heads = block_at(pools["first_free"], np.arange(len(pools)))
        partial = np.flatnonzero((heads < len(places))[of_blocks])
        links = block_at(words[places[partial]], of_blocks[partial])
        used = np.flatnonzero(~_on_lists(len(places), heads, partial, links))
        of_blocks = of_blocks[used]
        # A thread may have been stopped between two steps of an allocation.
        sound &= abs(np.bincount(of_blocks, minlength=len(pools)) - pools["used"]) <= 1
        blocks = Blocks(addresses[of_blocks] + offsets[used], sizes[of_blocks], words, places[used])
        return blocks, addresses[~sound]


def _first_pool(arenas: Rows) -> I64:
    starts: I64 = arenas["address"] + -arenas["address"] % _POOL_BYTES
    return starts


def _well_formed(pools: Rows) -> Bools:
    sizes = (pools["size_class"].astype(np.int64) + 1) * _ALIGNMENT
    flags: Bools = (
        (pools["size_class"] < _SIZE_CLASSES)
        & (pools["last_offset"] == _POOL_BYTES - sizes)
        & (pools["unused_from"] > _POOL.itemsize)
        & (pools["unused_from"] <= _POOL_BYTES)
    )
    return flags


def _on_lists(count: int, heads: I64, linked: I64, links: I64) -> Bools:
    """Which nodes are on the lists. `count` ends one. Each round doubles the length of a link."""
    jumps, found = np.full(count + 1, count), np.zeros(count + 1, np.bool_)
    jumps[linked], found[heads], found[count] = links, True, True
    while not found[beyond := jumps[linked[found[linked]]]].all():
        found[beyond] = True
        jumps[linked] = jumps[jumps[linked]]
    return found[:count]
