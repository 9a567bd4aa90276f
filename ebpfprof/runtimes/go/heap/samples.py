"""The lines that allocated objects: from the runtime's own profile, or else from the code."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, dropwhile
from math import expm1

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import Role
from ebpfprof.common.symbols import Symbol
from ebpfprof.runtimes.go.heap.code import Code
from ebpfprof.runtimes.go.heap.forms import Forms
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.spans import SpanTable
from ebpfprof.worker.snapshot.heap import Sample

_DEFAULT_RATE = 512 << 10
_MOST_SPECIALS = 1 << 18
_MOST_ROUNDS = 256
_MOST_SAMPLES = 1 << 15
_MOST_BUCKETS = 4096
_MOST_FRAMES = 32
_MOST_TYPES = 64
_SAMPLES_OF_A_KIND = 1024
# From runtime/mprof.go.
_BUCKET = np.dtype(
    [
        ("lists", "V16"),
        ("type", "<i8"),
        ("hash", "V8"),
        ("size", "<i8"),
        ("depth", "<i8"),
        ("stack", "<i8", _MOST_FRAMES),
    ]
)
_MEMORY_PROFILE = 1
_RUNTIME = ("runtime.", "internal/runtime/")


def _profiled(program: Program, table: SpanTable) -> Iterator[Sample]:
    """A sampled object has a special record in its span's list, which points to a stack."""
    addresses, buckets, sizes = _profile_records(program, table)
    step = 1 + len(addresses) // _MOST_SAMPLES
    distinct, which, counts = np.unique(buckets[::step], return_inverse=True, return_counts=True)
    rows = program.memory.gather(distinct, _BUCKET)
    sound = np.flatnonzero((rows["type"] == _MEMORY_PROFILE) & (rows["depth"] > 0))
    sound = sound[(-counts[sound]).argsort(kind="stable")[:_MOST_BUCKETS]]
    pcs = {n: rows["stack"][n, : rows["depth"][n]].tolist() for n in sound.tolist()}
    program.frames(list(chain(*pcs.values())))
    # The profile has an address for each inlined call too.
    stacks = {
        n: _callers([each[0] for each in program.frames(own) if each]) for n, own in pcs.items()
    }
    variable = program.binary.remember(
        "rate", lambda: program.binary.sources.find("runtime.MemProfileRate")
    )
    rate = (
        max(program.memory.word(variable.address + program.bias), 1) if variable else _DEFAULT_RATE
    )
    columns = addresses[::step], which, sizes[::step], rows["size"][which]
    for address, bucket, size, asked in zip(*(each.tolist() for each in columns), strict=True):
        if stacks.get(bucket) and 0 < asked <= size:
            yield Sample(address, stacks[bucket], int(step * size / -expm1(-size / rate)))


def of_objects(
    program: Program, code: Code, forms: Forms, graph: Graph, numbers: np.ndarray
) -> list[Sample]:
    """The profile's, and some objects of each type that only one line allocates.

    `numbers` has each object's form. Reflection allocates with no line of its own, so the profile
    may contradict that line.
    """
    found = list(_profiled(program, graph.table))
    objects, _ = graph.find(np.array([sample.address for sample in found], np.int64))
    lines: defaultdict[int, set[Symbol]] = defaultdict(set)
    for sample, number in zip(found, numbers[objects].tolist(), strict=True):
        lines[number].add(sample.frames[0])
    counts = np.bincount(numbers)
    known = [(n, forms.all[n]) for n in np.flatnonzero(counts).tolist()]
    known = [(n, form) for n, form in known if form.role != Role.PLUMBING and not form.repeats]
    known.sort(key=lambda each: -counts[each[0]] * each[1].type.size)
    for number, form in known[:_MOST_TYPES]:
        frames = code.only_site(form.type)
        if frames and lines[number] <= {frames[0]} and not frames[0].function.startswith(_RUNTIME):
            chosen, weight = _some(np.flatnonzero(numbers == number))
            # If the profile stands for the type, each of these stands only for itself.
            size = int(int(graph.sizes[chosen[0]]) * (1 if lines[number] else weight))
            found += [Sample(each, frames, size) for each in graph.table.addresses[chosen].tolist()]
    return found


def go_statements(goroutines: Goroutines) -> Iterator[Sample]:
    counts = np.bincount(goroutines.statement_of)
    for statement in (-counts).argsort(kind="stable")[:_MOST_TYPES].tolist():
        if frames := goroutines.statements[statement]:
            own = np.flatnonzero(goroutines.statement_of == statement)
            size = (goroutines.highs[own] - goroutines.lows[own]).sum()
            yield Sample(int(goroutines.lows[own[0]]), frames, int(size))


def _some(objects: I64) -> tuple[I64, float]:
    """A choice that no pattern in the addresses can skew, and how many each stands for."""
    count = min(len(objects), _SAMPLES_OF_A_KIND)
    return np.random.default_rng(0).choice(objects, count, replace=False), len(objects) / count


def _callers(frames: list[Symbol]) -> tuple[Symbol, ...]:
    return tuple(dropwhile(lambda frame: frame.function.startswith(_RUNTIME), frames))


def _profile_records(program: Program, table: SpanTable) -> tuple[I64, I64, I64]:
    """Objects, what could be their buckets, and their sizes."""
    head = program.layout("runtime.special", "next", "offset")
    size = program.structures["runtime.special"].size
    spans = np.flatnonzero(table.specials)
    records, found, room = table.specials[spans], [np.zeros((3, 0), np.int64)], _MOST_SPECIALS
    for _ in range(_MOST_ROUNDS):
        if not len(records) or room <= 0:
            break
        room -= len(records)
        data = program.memory.gather(records, f"V{size + 8}").view(np.uint8).reshape(-1, size + 8)
        rows = data[:, : head.itemsize].copy().view(head)[:, 0]
        buckets = data[:, size:].copy().view(np.int64)[:, 0]
        each = np.array([table.starts[spans] + rows["offset"], buckets, table.sizes[spans]])
        found.append(each[:, ~table.arenas.holds(buckets) & (buckets > 0)])
        more = (rows["next"] != 0) & (rows["next"] != records)
        records, spans = rows["next"][more], spans[more]
    addresses, buckets, sizes = np.hstack(found)
    addresses, firsts = np.unique(np.column_stack([addresses, buckets]), axis=0, return_index=True)
    return addresses[:, 0], buckets[firsts], sizes[firsts]
