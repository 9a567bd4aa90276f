"""Declared allocators: one of our own, and HAProxy's against its `show pools`."""

import contextlib
import re
import socket
import time
from collections import Counter

from ebpfprof.analysis.results import Results
from ebpfprof.recording.reader import Recording
from ebpfprof.server.metrics.memory import pool_families
from tests import needs
from tests.profiling import CPU_ONLY, EBPFPROF, ENVIRONMENT, Profile, ebpfprof, run, started
from tests.unit.probes.declarations import DECLARATION

HAPROXY = """
global
    nbthread 2
    stats socket {folder}/stats
defaults
    mode http
    timeout client 5m
frontend shop
    bind {folder}/shop
    http-request return status 200 content-type text/plain string hello
"""


def test_counts_equal_the_programs(build, tmp_path):
    flags = [*CPU_ONLY, "--pools", DECLARATION]
    profile = run(tmp_path / "arena", [build("arena.c", "-pthread")], flags)
    fields = ("allocs", "frees", "resets", "bytes", "live", "live_bytes")
    assert {row["pool"]: tuple(map(row.get, fields)) for row in profile.report["pools"]} == {
        "small": (1000, 900, 0, 24_000, 100, 2400),
        "large": (1000, 1000, 0, 4_000_000, 0, 0),
        "request": (103, 0, 11, 10_300, 3, 300),
    }
    assert "small" in profile.stderr.partition("POOLS")[2]
    assert re.search(
        r"103 .* 2,103 .* total", ebpfprof("report", profile.path, "--table", "pools").stdout
    )
    with Recording.open(profile.path) as recording:
        samples = [s for f in pool_families(Results(recording), 0) for s in f.samples]
    assert ("ebpfprof_pool_allocations_total", 2103) in [(s.name, s.value) for s in samples]
    assert not any(sample.labels["pool"] for sample in samples)


def test_of_two_names_for_one_function_the_first_declaration_counts(build, tmp_path):
    alias = '[[reset]]\nfunction = "pool_release"\npool = "arg0"\n'
    (path := tmp_path / "arena.toml").write_text(DECLARATION.read_text() + alias)
    profile = run(tmp_path / "arena", [build("arena.c", "-pthread")], [*CPU_ONLY, "--pools", path])
    counts = {row["pool"]: (row["frees"], row["resets"]) for row in profile.report["pools"]}
    assert counts == {"small": (900, 0), "large": (1000, 0), "request": (0, 11)}
    assert "pool_release" not in profile.stderr


def connect(path):
    deadline = time.monotonic() + 30
    while (client := socket.socket(socket.AF_UNIX)).connect_ex(str(path)):
        client.close()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return client


def own_counts(stats):
    """Objects in the caches of threads count as used there, although they have been freed."""
    stats.sendall(b"show pools\n")
    text = b""
    while not text.endswith(b"\n> ") or b"Total" not in text:
        text += stats.recv(65536)
    pattern = r"Pool (\S+) \((\d+) bytes\).* (\d+) used \(~(\d+) by thread caches\)"
    live, sizes = Counter(), Counter()
    for name, size, used, cached in re.findall(pattern, text.decode()):
        live[name] += int(used) - int(cached)
        sizes[name] += (int(used) - int(cached)) * int(size)
    return live, sizes


def test_live_objects_agree_with_haproxys_own(tmp_path):
    (config := tmp_path / "haproxy.cfg").write_text(HAPROXY.format(folder=tmp_path))
    command = ["--", needs.tool("haproxy"), "-db", "-dMno-merge", "-f", config]
    path = tmp_path / "haproxy"
    needs.root()
    words = [*EBPFPROF, "run", "--no-web", "--heap", "exact", "-o", path, *command]
    with (
        started(words, env=ENVIRONMENT) as profiler,
        contextlib.ExitStack() as clients,
    ):
        clients.callback(profiler.wait)
        clients.callback(profiler.terminate)
        stats = clients.enter_context(connect(tmp_path / "stats"))
        stats.sendall(b"prompt; set timeout cli 300\n")
        for number in range(60):
            client = clients.enter_context(connect(tmp_path / "shop"))
            client.sendall(b"GET / HTTP/1.1\r\nHost: shop\r\n\r\n")
            assert b"hello" in client.recv(4096)
            if number % 3 == 0:
                client.close()
            elif number % 3 == 1:
                client.sendall(b"GET / HT")
        # The command itself takes buffers, which are gone when its answer has been sent.
        deadline, differing = time.monotonic() + 30, True
        while differing and time.monotonic() < deadline:
            live, sizes = own_counts(stats)
            time.sleep(1.1)
            ours = {row["pool"]: row for row in Profile(path).report["pools"]}
            seen = {name: row["live"] for name, row in ours.items()}
            differing = {
                name: (live[name], seen.get(name, 0))
                for name in {*live, *seen}
                if abs(live[name] - seen.get(name, 0)) > (2 if name == "buffer" else 0)
            }
    assert not differing
    assert live["connection"] == 41 and len(+live) >= 8
    assert ours["connection"]["live_bytes"] == sizes["connection"]
