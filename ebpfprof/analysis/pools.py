"""The allocations and frees of each declared pool."""

from collections import defaultdict

import msgspec

from ebpfprof.analysis.coverage import armed_share
from ebpfprof.recording.facts import OtherPoolAllocs, PoolCounts, ProcessPools
from ebpfprof.recording.reader import Recording


class Pool(msgspec.Struct):
    """Counts are of the calls that were seen. Pools of one name in a process are added up."""

    pid: int | None
    allocator: str
    pool: str
    allocs: int
    frees: int | None = None
    resets: int | None = None
    bytes: int | None = None
    live: int | None = None
    """Allocated since the probes went live, and not freed. None if a free may have been missed."""
    live_bytes: int | None = None
    coverage: float | None = None
    ended: bool = False
    """Its process has exited, or runs another program."""


def pools(recording: Recording) -> list[Pool]:
    """The pools with the most live bytes come first, and then the busiest."""
    found: dict[tuple[int, tuple[str, str]], Pool] = {}
    shares = armed_share(recording, "pools")
    for fact in sorted(recording.facts(ProcessPools).values(), key=lambda fact: fact.process):
        named = defaultdict[tuple[str, str], list[PoolCounts]](list)
        for row in fact.pools:
            address = f"{row.address:#x}" if row.address else row.allocator
            named[row.allocator, row.name or address].append(row)
        process = recording.processes[fact.process]
        for names, rows in named.items():
            sized = all(row.sized or not row.allocs for row in rows)
            tracked = fact.unbroken and not any(row.untracked for row in rows)
            pool = Pool(
                process.pid,
                *names,
                allocs=sum(row.allocs for row in rows),
                frees=sum(row.frees for row in rows),
                resets=sum(row.resets for row in rows),
                bytes=sum(row.bytes for row in rows) if sized else None,
                live=sum(row.live for row in rows) if tracked else None,
                live_bytes=sum(row.live_bytes for row in rows) if tracked and sized else None,
                coverage=shares.get(process.id),
                ended=process.end_ns is not None,
            )
            key = recording.lineage.latest(process.id), names
            found[key] = _across_runs(found[key], pool) if key in found else pool
    ranked = sorted(
        found.values(), key=lambda p: (-(p.live_bytes or 0), -(p.bytes or 0), -p.allocs)
    )
    others = recording.facts(OtherPoolAllocs).values()
    return ranked + [Pool(None, "", "[other]", fact.allocs) for fact in others]


def _across_runs(earlier: Pool, later: Pool) -> Pool:
    """Adds up the counts of two of a daemon's runs. Only the later one knows what is live."""
    counts = ("allocs", "frees", "resets", "bytes")
    pairs = {field: (getattr(earlier, field), getattr(later, field)) for field in counts}
    sums = {field: None if None in pair else sum(pair) for field, pair in pairs.items()}
    shares = [pool.coverage for pool in (earlier, later) if pool.coverage is not None]
    return msgspec.structs.replace(later, coverage=min(shares, default=None), **sums)
