"""Turns the records between two commits into a few compressed rows."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ebpfprof.common.arrays import I64, U32, U64
from ebpfprof.recording import chunks
from ebpfprof.recording.array_ops import with_room
from ebpfprof.recording.blocks import pack_columns, pack_strings
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.interning import KeyTable, StackInterner
from ebpfprof.recording.model import Bulk, Events, Frames, Names, Stacks, Unmeasured
from ebpfprof.recording.names import StringNumbers, to_columns
from ebpfprof.recording.schema import ROOTS, UNMEASURED_ROOT, Statement, insert_block


class Batch:
    """Holds records back, since numpy's cost is mostly per call and small blocks compress badly."""

    def __init__(self, first_node: int = ROOTS, first_string: int = 1) -> None:
        self._first_node, self._first_string = first_node, first_string
        self.held = 0
        """Roughly how many values are waiting."""
        self._frames: list[Frames] = []
        self._names: list[Names] = []
        self._walks: list[Stacks | Events] = []
        self._strings = StringNumbers(first_string)
        self._interner = StackInterner(first_node)
        self._keys = KeyTable()
        # A key that was never described has number 0, and its weight is drawn as lost.
        self._node_of_key: U32 = np.array([UNMEASURED_ROOT + Unmeasured.LOST], np.uint32)
        numbers = self._numbers(np.array(list(Unmeasured), np.uint64))
        self._node_of_key[numbers] = [UNMEASURED_ROOT + key for key in Unmeasured]

    @property
    def totals(self) -> dict[str, int]:
        """The numbers that the next node and the next string will get."""
        return {
            "stacks": self._first_node + self._interner.added,
            "strings": self._first_string + self._strings.added,
        }

    @property
    def entries(self) -> int:
        """The size of the dictionaries, which only grow."""
        return self._keys.count + self._interner.added + 4 * self._strings.added

    def add(self, record: Bulk) -> None:
        if isinstance(record, Frames):
            self._frames.append(record)
            self.held += len(record.ids)
        elif isinstance(record, Names):
            self._names.append(record)
            self.held += 8 * len(record.frames)
        else:
            self._walks.append(record)
            self.held += len(record.frames if isinstance(record, Stacks) else record.times)

    def drain(self) -> list[Statement]:
        statements = [*self._frame_rows(), *self._name_rows(), *self._walk_rows()]
        self._frames, self._names, self._walks, self.held = [], [], [], 0
        return statements

    def nodes_of(self, keys: list[int]) -> list[int]:
        """The nodes of these stack keys, as of the last `drain`."""
        nodes: list[int] = self._node_of_key[self._keys.find(np.array(keys, np.uint64))].tolist()
        return nodes

    def _frame_rows(self) -> Iterator[Statement]:
        if self._frames:
            ids = np.concatenate([frames.ids for frames in self._frames]).astype(np.int64)
            modules = np.concatenate([frames.modules for frames in self._frames])
            addresses = np.concatenate([frames.addresses for frames in self._frames])
            yield insert_block("frames", pack_columns(np.diff(ids, prepend=0), modules, addresses))

    def _name_rows(self) -> Iterator[Statement]:
        if self._names:
            columns = to_columns(self._names, self._strings)
            if strings := self._strings.take_new():
                yield insert_block("strings", pack_strings(strings))
            yield insert_block("names", pack_columns(*columns))

    def _walk_rows(self) -> Iterator[Statement]:
        stacks = [record for record in self._walks if isinstance(record, Stacks)]
        nodes = np.zeros(0, np.int64)
        if stacks:
            nodes, steps_back, frames = self._interner.add(
                np.concatenate([record.endings for record in stacks]),
                np.concatenate([record.depths for record in stacks]),
                np.concatenate([record.frames for record in stacks]),
            )
            if len(frames):
                yield insert_block("stacks", pack_columns(steps_back, frames))
        for profile, parts in self._resolve(stacks, nodes).items():
            yield from chunks.insertions(profile, EventRows.joined(parts))

    def _resolve(self, stacks: list[Stacks], nodes: I64) -> dict[str, list[EventRows]]:
        """Events with nodes for keys. A key means what it meant when the event was written."""
        events = [record for record in self._walks if isinstance(record, Events)]
        nothing = np.zeros(0, np.uint64)
        bound = self._numbers(np.concatenate([nothing, *(record.keys for record in stacks)]))
        used = self._keys.find(np.concatenate([nothing, *(record.stacks for record in events)]))
        resolved = defaultdict(list)
        for record in self._walks:
            if isinstance(record, Stacks):
                count = len(record.keys)
                self._node_of_key[bound[:count]] = nodes[:count]
                bound, nodes = bound[count:], nodes[count:]
            else:
                count = len(record.stacks)
                found, used = self._node_of_key[used[:count]].astype(np.int64), used[count:]
                threads, ones = record.threads.astype(np.int64), np.ones(count, np.int64)
                rows = EventRows(record.times, threads, found, record.weights, ones)
                resolved[record.profile].append(rows)
        return resolved

    def _numbers(self, keys: U64) -> I64:
        numbers, new = self._keys.add(keys)
        self._node_of_key = with_room(self._node_of_key, self._keys.count + 1)
        self._node_of_key[numbers[new]] = self._node_of_key[0]
        return numbers
