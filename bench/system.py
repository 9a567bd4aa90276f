"""The daemon runs with its defaults (19 Hz, GC probes on) over a cgroup of C, Python, Perl and
shell processes, a fifth of them idle and a fifth in mount namespaces of their own, which together
keep about one core busy. Its cost is its three processes' CPU time plus its BPF programs', by its
own /metrics, after a warm-up of 25 s; it is scraped every 15 s. Memory is summed PSS plus BPF
maps. The 2,000 processes do the same total work. The 10,000 short processes follow 2,000 others,
which bring the one-time costs. The simulated day has 38 samples a second from 200 processes, of
20,000 distinct stacks 30 frames deep, and is asked of a server that has not yet opened the file.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.figures import Figure
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.common.units import SECOND
from ebpfprof.recording import model
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.store import Store
from tests.unit.server.client import ask, serving
from tests.unit.system.host import (
    MEMORY,
    Cgroup,
    build_tenants,
    daemon,
    metrics,
    scrapes_around_short_processes,
)

TITLE = "The system-wide daemon"


def measure(folder: Path) -> Iterator[Figure]:
    yield from steady(folder)
    yield from short_lived(folder)
    yield from day(folder)


def steady(folder: Path) -> Iterator[Figure]:
    share, memory = _cost(folder, 200)
    yield Figure("CPU of the host, 200 processes", f"{share:.2%}", "", "1%", share <= 0.01)
    yield Figure("Memory, 200 processes", f"{memory:.0f} MB", "", "250 MB", memory <= 250)
    many_share, many_memory = _cost(folder, 2000)
    met = many_share <= 10 * share and many_memory <= 10 * memory
    ours = f"{many_share:.2%}, {many_memory:.0f} MB"
    yield Figure("CPU and memory, 2,000 processes", ours, "", "at most 10 times as much", met)


def _cost(folder: Path, count: int) -> tuple[float, float]:
    def spent(found: dict[str, float]) -> float:
        return found["ebpfprof_profiler_cpu_seconds_total"] + found["ebpfprof_bpf_seconds_total"]

    with Cgroup() as cgroup:
        cgroup.populate(build_tenants(folder), rest_ms=8 * count, count=count)
        with daemon(folder / f"steady{count}", cgroup) as profile:
            scrapes = []
            for pause in (10, 15, 15, 15):
                time.sleep(pause)
                scrapes.append(metrics(profile.url))
    first, last = scrapes[1], scrapes[-1]
    seconds = last["ebpfprof_recorded_seconds_total"] - first["ebpfprof_recorded_seconds_total"]
    share = (spent(last) - spent(first)) / seconds / (os.cpu_count() or 1)
    return share, max(scrape[MEMORY] for scrape in scrapes[1:]) / 1e6


def short_lived(folder: Path) -> Iterator[Figure]:
    tenants = build_tenants(folder)
    with Cgroup() as cgroup, daemon(folder / "short.ebpfprof", cgroup) as profile:
        scrapes = scrapes_around_short_processes(profile.url, cgroup, tenants, folder)
    before, after = (scrape[MEMORY] / 1e6 for scrape in scrapes)
    what = "before and after 10,000 short, differently named processes"
    yield Figure(f"Memory {what}", f"{before:.0f}, {after:.0f} MB", "", "flat", after < before + 5)
    series = [len(scrape) for scrape in scrapes]
    yield Figure("Metric series then", "{}, {}".format(*series), "", "flat", series[0] == series[1])
    yield Figure("Their complete stacks", f"{profile.complete:.1%}", "", "", None)


def day(folder: Path) -> Iterator[Figure]:
    store = Store(folder / "day", Retention(), print)
    store.make_room()
    for record in _day():
        store.write(record)
    store.close()
    with serving(folder / "day") as listener:
        start = time.monotonic()
        reply = ask(listener, "/api/stacks", {"Accept": "application/octet-stream"})
        took = time.monotonic() - start
    assert reply.status == 200
    yield Figure("Flame graph of a simulated day", f"{took:.2f} s", "", "1 s", took <= 1)
    yield Figure("Its store", f"{(folder / 'day').stat().st_size / 1e6:.0f} MB", "", "", None)


def _day(stacks: int = 20_000, depth: int = 30, step: int = 10) -> Iterator[model.Record]:
    """Each stack is announced when it first occurs, as the collector does."""
    chance = np.random.default_rng(1)
    yield model.Run(time.time_ns(), "system", ["cpu"], {"hz": 19}, {})
    yield model.Module(1, model.ModuleKind.NATIVE, "app")
    ids = np.arange(1, 5001, dtype=np.uint32)
    yield model.Frames(ids, np.ones_like(ids), ids.astype(np.uint64))
    names = [[Symbol(f"function_{n}", None, None, True)] for n in ids]
    yield model.Names(1, NameSource.DEBUG_INFO, ids, names)
    for n in range(1, 201):
        yield model.Process(n, n, f"service_{n % 20}", 0)
        yield model.Thread(n, n, n, "main")
    # A stack shares all but its innermost eight frames with others of its process.
    frames = chance.integers(1, 5001, (200, depth), np.uint32)[np.arange(stacks) % 200]
    frames[:, :8] = chance.integers(1, 5001, (stacks, 8))
    sent = np.zeros(stacks, np.bool_)
    for second in range(0, 86_400, step):
        drawn = (chance.random(38 * step) ** 3 * stacks).astype(np.int64)
        if count := len(new := np.unique(drawn[~sent[drawn]])):
            sent[new] = True
            shape = np.zeros(count, np.uint8), np.full(count, depth, np.uint32)
            yield model.Stacks((new + 256).astype(np.uint64), *shape, frames[new].ravel())
        times = chance.integers(second * SECOND, (second + step) * SECOND, len(drawn))
        threads, keys = (drawn % 200 + 1).astype(np.uint32), (drawn + 256).astype(np.uint64)
        yield model.Events("cpu", times, threads, keys, np.full(len(drawn), SECOND // 19))
        yield model.Progress((second + step) * SECOND)
