"""A recording of 30 s in which check_auth leaks 6,400 bytes a second and parse churns."""

import msgspec

from ebpfprof.capture.collectors.snapshots.series import Series
from ebpfprof.common.snapshots import NO_HOLDER, Fate, Holder, Parts, Role, Snapshot, TypeTotal
from ebpfprof.recording import heap_facts
from ebpfprof.recording.memory_facts import LatestSnapshot
from ebpfprof.recording.model import Readings, Stacks
from tests import synthetic
from tests.synthetic import SECOND, Frame, Sample

LEAK = ["main", Frame("check_auth", file="src/svc.c", line=14), "xmalloc", "malloc"]
CHURN = ["main", Frame("parse", file="src/svc.c", line=40), "calloc"]


def write(path, *extra):
    summary = heap_facts.Summary("glibc", "exact", 0, 30 * SECOND, 30 * SECOND, 0, samples=29000)
    readings = [Readings(s * SECOND, 1, {"heap_net_blocks": 100 * s}) for s in range(1, 30)]
    return _write(path, summary, [*readings, *extra])


def write_windowed(path, growth, times=1, **more):
    """Windows saw `times` those 6,400 bytes a second, while the process grew by `growth`."""
    summary = heap_facts.Summary("glibc", "windowed", 0, 30 * SECOND, SECOND, samples=29000)
    summary = msgspec.structs.replace(summary, **more)
    readings = [Readings(s * SECOND, 1, {"heap_bytes": growth * s}) for s in range(1, 30)]
    slices = heap_facts.SLICES
    kept = heap_facts.Survivors(
        0, [5] * slices, [30 * 6400 * times // slices] * slices, 0, 0, 0, True
    )
    return _write(path, summary, readings, survivors=[kept], evidence_end_ns=30 * SECOND)


def _write(path, summary, readings, **evidence):
    samples = []
    for second in range(1, 30):
        for stack, families, blocks in ((LEAK, ["alloc", "inuse"], 100), (CHURN, ["alloc"], 900)):
            for family in families:
                samples.append(Sample(stack, blocks, time=second, profile=f"{family}_objects"))
                samples.append(Sample(stack, 64 * blocks, time=second, profile=f"{family}_space"))
        samples.append(Sample(CHURN, SECOND, time=second))
    stacks = [record for record in synthetic.records(samples) if isinstance(record, Stacks)]
    keys = list(dict.fromkeys(key for record in stacks for key in record.keys.tolist()))
    details = heap_facts.Details(
        sizes=[(0, 7, 2900, 2900), (1, 7, 26100, 26100)],
        lifetimes=[(1, 12, 26100, 26100)],
        **evidence,
    )
    extra = [summary.record(1), details.record(1, stack_keys=keys), *readings]
    return synthetic.write(path, samples, duration=30, extra=extra)


def write_snapshots(path):
    """With no probe at all: `shop.<b>.pending` gains 100 KB of `Order` a second."""
    series = Series()
    for second in range(1, 30, 2):
        size = 100_000 * second
        orders = [TypeTotal("Order", Role.OWN, True, size // 100, size)]
        holders = [
            Holder("shop.<b>", NO_HOLDER, Fate.HELD, size // 100 + 1, size + 64, 0, orders),
            Holder("shop.<b>.pending", 0, Fate.HELD, size // 100, size, 0, orders),
        ]
        snapshot = Snapshot(size + 64, Parts(managed_live=size + 64), [], holders, orders)
        series.add(second * SECOND, snapshot)
    facts = [LatestSnapshot(1, 29 * SECOND, snapshot), series.history(1)]
    samples = [Sample(CHURN, SECOND, time=second) for second in range(1, 30)]
    return synthetic.write(path, samples, duration=30, extra=[fact.record(1) for fact in facts])
