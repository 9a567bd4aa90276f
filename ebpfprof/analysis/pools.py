"""What was taken from and given back to each pool."""

from collections import defaultdict
from operator import itemgetter
from typing import Any, NamedTuple

from ebpfprof.analysis.coverage import armed_share
from ebpfprof.recording.reader import Recording


class Pool(NamedTuple):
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
    """Those that hold most first, then the busiest."""
    found: dict[tuple[int, tuple[str, str]], Pool] = {}
    facts, shares = recording.facts("pools"), armed_share(recording, "pools")
    others = [Pool(None, "", "[other]", facts.pop("other")["allocs"])] if "other" in facts else []
    for fact in sorted(facts.values(), key=itemgetter("process")):
        named: defaultdict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
        for row in fact["pools"]:
            address = f"{row['address']:#x}" if row["address"] else row["allocator"]
            named[row["allocator"], row["name"] or address].append(row)
        process = recording.processes[fact["process"]]
        for names, rows in named.items():
            total = {
                k: sum(row[k] for row in rows) for k in rows[0] if k not in ("allocator", "name")
            }
            sized = all(row["sized"] or not row["allocs"] for row in rows)
            tracked = fact["unbroken"] and not total["untracked"]
            counts = total["allocs"], total["frees"], total["resets"]
            levels = (
                total["live"] if tracked else None,
                total["live_bytes"] if tracked and sized else None,
            )
            size = total["bytes"] if sized else None
            state = shares.get(process.id), process.end_ns is not None
            pool = Pool(process.pid, *names, *counts, size, *levels, *state)
            key = recording.lineage.latest(process.id), names
            found[key] = _across_runs(found[key], pool) if key in found else pool
    ranked = sorted(
        found.values(), key=lambda p: (-(p.live_bytes or 0), -(p.bytes or 0), -p.allocs)
    )
    return ranked + others


def _across_runs(earlier: Pool, later: Pool) -> Pool:
    """What is live is known only of a daemon's last run."""
    sums: dict[str, Any] = {}
    for field in "allocs", "frees", "resets", "bytes":
        pair = getattr(earlier, field), getattr(later, field)
        sums[field] = None if None in pair else sum(pair)
    shares = [pool.coverage for pool in (earlier, later) if pool.coverage is not None]
    return later._replace(**sums, coverage=min(shares, default=None))
