"""Draws a snapshot as the profile `held_space`, whose stacks are holders and end in types."""

import hashlib
from collections import Counter

import numpy as np

from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.stacks.frames import Stack
from ebpfprof.capture.stacks.words import module_word
from ebpfprof.common.snapshots import HOLDERS_MODULE, NO_HOLDER, PROFILE, Fate, Snapshot
from ebpfprof.recording.model import Events, Unmeasured, UnwindStatus

_TYPES_MODULE = "[types]"
_UNHELD = {Fate.LOST: "[lost blocks]", Fate.UNKNOWN: "[no known holder]"}
_MOST_STACKS = 1500
"""Of one snapshot. The smaller ones are `[other]`."""
_MOST_NAMES = 100_000

Frames = tuple[tuple[str, str], ...]
"""Each is a module and a name. The root comes first."""


class HeldProfile:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._modules: dict[str, int] = {}
        self._names: list[str] = []
        self._words: dict[tuple[str, str], int] = {}
        self._levels: dict[Image, Counter[int]] = {}

    def add(self, image: Image, snapshot: Snapshot, time_ns: int) -> None:
        self._context.sink.add_profiles([PROFILE])
        level, before = Counter[int](), self._levels.get(image, Counter())
        for rank, (frames, size) in enumerate(_own_bytes(snapshot).most_common()):
            if rank >= _MOST_STACKS or len(self._names) > _MOST_NAMES:
                level[Unmeasured.OTHER] += size
                continue
            words = np.array(list(map(self._word, frames[::-1])), np.uint64).tobytes()
            key = int.from_bytes(hashlib.blake2b(words, digest_size=8).digest()) | 1 << 63
            level[key] += size
            if key not in before:
                self._context.stacks.add(Stack(key, UnwindStatus.COMPLETE, words, image))
        self._context.stacks.flush()
        self._set_level(image, level, time_ns)

    def forget_ended(self) -> None:
        for image in list(self._levels):
            if image.end is not None:
                self._set_level(image, Counter(), self._context.sink.since_start(image.end))
                del self._levels[image]

    def _set_level(self, image: Image, level: Counter[int], time_ns: int) -> None:
        sink, changes = self._context.sink, level.copy()
        changes.subtract(self._levels.get(image, {}))
        self._levels[image] = level
        if rows := {key: change for key, change in changes.items() if change}:
            times = np.full(len(rows), time_ns, np.int64)
            threads = np.full(len(rows), sink.thread_id(image, image.pid), np.uint32)
            stacks, weights = np.array(list(rows), np.uint64), np.array(list(rows.values()))
            sink.emit(Events(PROFILE, times, threads, stacks, weights))

    def _word(self, frame: tuple[str, str]) -> int:
        module, name = frame
        if module not in self._modules:
            self._modules[module] = self._context.modules.invent(module, self._names.__getitem__)
        if frame not in self._words:
            self._words[frame] = module_word(self._modules[module]) | len(self._names)
            self._names.append(name)
        return self._words[frame]


def _own_bytes(snapshot: Snapshot) -> Counter[Frames]:
    """Each byte but those of garbage counts once."""
    holders, sizes, chains = snapshot.holders, Counter[Frames](), list[Frames]()
    rests = [holder.bytes for holder in holders]
    types = [Counter({each.name: each.bytes for each in holder.types}) for holder in holders]
    for holder in holders:
        above = () if holder.parent == NO_HOLDER else chains[holder.parent]
        name = _UNHELD.get(holder.fate, holder.path)
        chains.append((*above, (HOLDERS_MODULE, name)))
        if above:
            rests[holder.parent] -= holder.bytes
            types[holder.parent].subtract({each.name: each.bytes for each in holder.types})
    for holder, chain, rest, own in zip(holders, chains, rests, types, strict=True):
        if holder.fate != Fate.GARBAGE:
            for name, size in own.most_common():
                sizes[*chain, (_TYPES_MODULE, name)] += (taken := max(min(size, rest), 0))
                rest -= taken
            sizes[chain] += rest
    return +sizes
