"""Reads the frames of threads, generators and coroutines."""

from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.layout import TYPE
from ebpfprof.runtimes.cpython.heap.words import read_rows, read_words
from ebpfprof.worker.snapshot.spans import Spans

_MOST_THREADS, _MOST_FRAMES = 1 << 14, 1 << 14
_STACK_TOP = 64
_FRAME_OF_OBJECT = 24
_TAGS = 3
_LARGEST_CHUNK = 1 << 24


class Frame(NamedTuple):
    code: int
    globals: int
    variables: dict[int, int]
    """By the address of the name."""


class Frames:
    def __init__(self, python: Interpreter) -> None:
        self._python, self._memory, self._at = python, python.memory, python.at

    def read(self, frame: int) -> Frame | None:
        memory, at = self._memory, self._at
        code = memory.word(frame + at["frame_code"]) & ~_TAGS
        if memory.word(code + TYPE) != self._python.layout.code_type:
            return None
        names = self._python.names.variables(code)
        values = memory.unpack(f"<{len(names)}q", frame + at["frame_locals"])
        variables = {n: value & ~_TAGS for n, value in zip(names, values, strict=True) if value}
        return Frame(code, memory.word(frame + at["frame_globals"]), variables)

    def threads(self) -> list[int]:
        first = self._memory.word(self._python.state + self._at["first_thread"])
        return self._chain(first, self._at["next_thread"], _MOST_THREADS)

    def stacks(self) -> list[list[int]]:
        """The frames of each thread, the outermost first."""
        memory, at, left, stacks = self._memory, self._at, _MOST_FRAMES, []
        for thread in self.threads():
            if "thread_frame" in at:
                first = memory.word(thread + at["thread_frame"])
            else:
                first = memory.word(memory.word(thread + at["thread_cframe"]) + at["cframe_frame"])
            frames = self._chain(first, at["frame_previous"], left)
            left -= len(frames)
            stacks.append(frames[::-1])
        return stacks

    def unused_stacks(self) -> Spans:
        """What the frames that have returned left behind."""
        if "thread_stack_top" not in self._at:
            return Spans.of()
        threads = np.array(self.threads(), np.int64)
        top, limit = read_rows(self._memory, threads + self._at["thread_stack_top"], 2).T
        sane = (top > 0) & (limit > top) & (limit - top < _LARGEST_CHUNK)
        return Spans(top[sane], limit[sane])

    def of_generators(self, generators: I64) -> I64:
        """Zero for those that have finished."""
        frames = generators + self._at["generator_frame"]
        if self._python.minor == 10:
            return read_words(self._memory, frames)
        return frames * (self._states(generators) <= 0)

    def of_objects(self, objects: I64, limits: I64) -> I64:
        """Zero for the frame objects whose frames still belong to a thread or a generator."""
        if self._python.minor == 10:
            return objects
        frames = read_words(self._memory, objects + _FRAME_OF_OBJECT)
        return np.where((frames > objects) & (frames < limits), frames, 0)

    def running(self, generators: I64) -> Bools:
        flags: Bools = self._states(generators) == 0
        return flags

    def ends(self, frames: I64) -> I64:
        """Where the values of each end. It is past any block if the frame does not say."""
        top, _, depth = read_rows(self._memory, frames + _STACK_TOP, 3).T
        if self._python.minor >= 14:
            return np.where(top == 0, 1 << 62, top)
        if self._python.minor > 10:
            top, depth = frames + self._at["frame_locals"], top
        depth = depth.astype(np.int32).astype(np.int64)
        return np.where(depth < 0, 1 << 62, top + 8 * depth)

    def _states(self, generators: I64) -> np.ndarray:
        return self._memory.gather(generators + self._at["generator_state"], np.int8)

    def _chain(self, node: int, link: int, most: int) -> list[int]:
        found: dict[int, None] = {}
        while node > 0 and node not in found and len(found) < most and self._memory.region_at(node):
            found[node] = None
            node = self._memory.word(node + link)
        return list(found)
