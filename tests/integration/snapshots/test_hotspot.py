"""Java heaps, against what the programs hold and what `jcmd` counts."""

import contextlib
import http.client
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from functools import partial

import numpy as np
import pytest

from ebpfprof.runtimes.hotspot.heap.old import OldGeneration
from ebpfprof.runtimes.hotspot.heap.roots import RootSlots
from ebpfprof.worker.snapshot.memory import Memory
from tests import needs, profiling
from tests.integration.snapshots import taking

long = pytest.mark.long
COLLECTORS = ("G1", "Parallel", "Serial")
WIDE = "-XX:-UseCompressedOops"
# An order is two objects. The rest are the container and its parts.
HELD = {
    "shop.Holders.PENDING": 2 * 60_000 + 3,
    "shop.Holders.QUEUE": 3 * 4000 + 1,
    "shop.Holders.SERVER.sessions": 4 * 8000 + 2,
    "shop.Holders.SERVER.byCountry[]": 2 * 5000 + 2,
    "shop.Holders.TABLE": 2 * 1000 + 1,
    "shop.Holders.CURRENT[]": 2 * 3000 + 2,
    "shop.Holders.soft.referent": 2 * 1200 + 2,
}


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    sources = [
        taking.PROGRAMS / f"{name}.java" for name in ("Dying", "Holders", "Parked", "Service")
    ]
    subprocess.run([needs.tool("javac"), "-d", folder, *sources], check=True)
    return folder


def tool(version, name):
    """17 is Debian's. For the others: micromamba create -p TOOLS/java21 openjdk=21."""
    return (
        needs.tool(name) if version == 17 else needs.file(needs.TOOLS / f"java{version}/bin" / name)
    )


def java(classes, program, *flags, version=17, arguments=()):
    flags = "-Xmx256m", "-Xlog:disable", *flags  # A warning would pass for the first line.
    command = [tool(version, "java"), *flags, "-cp", classes, f"shop.{program}"]
    return taking.ready([*command, *arguments])


def histogram(pid, version):
    """The count and the bytes of each class, after a full collection."""
    text = subprocess.check_output(
        [tool(version, "jcmd"), str(pid), "GC.class_histogram"], text=True
    )
    rows = re.findall(r"^ *\d+: +(\d+) +(\d+) +(\S+)", text, re.MULTILINE)
    return {name: (int(count), int(size)) for count, size, name in rows}


def unread(found):
    return [problem for problem in found["problems"] if "HotSpot" in problem]


@pytest.mark.parametrize(
    ("version", "collector", "flags"),
    [
        (17, "G1", []),
        (17, "Parallel", [WIDE]),
        (17, "Serial", []),
        pytest.param(17, "G1", [WIDE, "-Xshare:off"], marks=long),
        pytest.param(17, "G1", ["-Xmx40g", "-XX:ObjectAlignmentInBytes=16"], marks=long),
        *(
            pytest.param(version, collector, flags, marks=long)
            for version in (21, 25)
            for collector in COLLECTORS
            for flags in ([], [WIDE])
        ),
        *(pytest.param(25, c, ["-XX:+UseCompactObjectHeaders"], marks=long) for c in COLLECTORS),
    ],
    ids=str,
)
def test_holders_and_totals(classes, version, collector, flags):
    with java(classes, "Holders", f"-XX:+Use{collector}GC", *flags, version=version) as process:
        found = taking.memory(process.pid)
        truth = histogram(process.pid, version)
    assert not unread(found)
    assert {path: taking.holder(found, path)["objects"] for path in HELD} == HELD
    assert taking.holder(found, "shop.Holders.SERVER.sessions")["type"] == "shop.Holders$Order"
    # A stale word on the stack may be taken for a variable that holds one of the orders.
    assert 2900 < taking.holder(found, "(local shop.Holders$Batch).orders")["objects"] <= 3002
    assert taking.holder(found, "shop.Holders.IMAGE")["bytes"] == (5 << 20) + 16
    assert taking.holder(found, "shop.Holders.BUFFERS")["bytes"] == pytest.approx(2e6, rel=0.01)
    assert "shop.Holders.weak" not in [each["held_by"] for each in found["holders"]]
    types = {each["type"]: (each["objects"], each["bytes"]) for each in found["types"]}
    assert types["shop.Holders$Order"] == truth["shop.Holders$Order"]
    assert types["byte[]"][1] == pytest.approx(truth["[B"][1], rel=0.05)
    total = sum(size for _, size in truth.values())
    assert found["parts"]["managed_live"] == pytest.approx(total, rel=0.05)


@pytest.mark.parametrize(("flag", "name"), [("Z", "ZGC"), ("Shenandoah", "Shenandoah")])
def test_other_collectors_are_refused(classes, flag, name):
    with java(classes, "Holders", f"-XX:+Use{flag}GC") as process:
        found = taking.memory(process.pid)
    assert [f"its collector is {name}" in problem for problem in unread(found)] == [True]
    assert found["parts"]["managed_live"] == 0


@pytest.mark.parametrize(
    "version", [17, pytest.param(21, marks=long), pytest.param(25, marks=long)]
)
def test_what_only_waits_for_a_collection_is_not_held(classes, version):
    with java(classes, "Dying", "-XX:+UseSerialGC", "-Xmn200m", version=version) as process:
        found = taking.memory(process.pid)
    types = {each["type"]: each["objects"] for each in found["types"]}
    # A stale word on the stack may hold a few more.
    assert 1000 <= types["shop.Dying$Payload"] < 1050
    assert taking.holder(found, "shop.Dying.NOTES")["bytes"] == pytest.approx(1.15e6, rel=0.1)


def ask(process, command):
    process.stdin.write(command)
    process.stdin.flush()
    return process.stdout.readline()


def interrupt(monkeypatch, owner, method, process, commands):
    """After each call of the method, has the JVM run the next of the collections, if any."""
    original = getattr(owner, method)

    def interrupted(*arguments):
        result = original(*arguments)
        if (command := next(commands, " ")) != " ":
            ask(process, command)
        return result

    monkeypatch.setattr(owner, method, interrupted)


def held(snapshot):
    return {each.path: each.objects for each in snapshot.holders if each.path in HELD}


@pytest.mark.parametrize(
    ("version", "collector"),
    [
        (17, "G1"),
        (17, "Serial"),
        pytest.param(17, "Parallel", marks=long),
        *(pytest.param(v, c, marks=long) for v in (21, 25) for c in COLLECTORS),
    ],
)
def test_collections_in_mid_read(classes, monkeypatch, version, collector):
    with (
        java(classes, "Holders", f"-XX:+Use{collector}GC", "-Xmn24m", version=version) as process,
        taking.in_process(process.pid) as (job, files),
    ):
        for in_old, in_young in (("  y  y", "yy"), ("   f  y", "f")):
            with monkeypatch.context() as patch:
                interrupt(patch, OldGeneration, "_read_piece", process, iter(in_old))
                interrupt(patch, RootSlots, "read", process, iter(in_young))
                assert held(job.run(files).snapshot) == HELD


def test_a_heap_that_never_stands_still_is_not_read(classes, monkeypatch):
    with (
        java(classes, "Holders", "-XX:+UseSerialGC", "-Xmn2m") as process,
        taking.in_process(process.pid) as (job, files),
    ):
        interrupt(monkeypatch, RootSlots, "read", process, itertools.repeat("y"))
        snapshot = job.run(files).snapshot
    assert any("moved the objects again and again" in each for each in snapshot.problems)
    assert not held(snapshot)


def damage(monkeypatch, change):
    """Calls `change(address, data)` for all that is read."""
    original = Memory._copy

    def copy(memory, data, address):
        original(memory, data, address)
        change(address, np.frombuffer(data, np.uint8))

    monkeypatch.setattr(Memory, "_copy", copy)


def test_a_damaged_heap_gives_a_partial_answer(classes, monkeypatch):
    def blank_every_fourth_page(address, data):
        if 0xF000_0000 <= address < 1 << 32:  # A heap of 256 MB lies there.
            data[(address + np.arange(len(data))) >> 12 & 3 == 3] = 0

    with (
        java(classes, "Holders", "-XX:+UseSerialGC") as process,
        taking.in_process(process.pid) as (job, files),
    ):
        damage(monkeypatch, blank_every_fourth_page)
        snapshot = job.run(files).snapshot
    assert any("belongs to no loaded class" in each for each in snapshot.problems)
    assert all(objects <= HELD[path] for path, objects in held(snapshot).items())
    assert any(
        each.name.startswith("HotSpot") and each.allocated_objects for each in snapshot.heaps
    )


@long
@pytest.mark.parametrize(("version", "collector"), [(17, "G1"), (21, "Parallel"), (25, "Serial")])
def test_random_damage_causes_no_crash(classes, monkeypatch, version, collector):
    random = np.random.default_rng(0)

    def scramble(share, _, data):
        places = random.integers(len(data), size=random.binomial(len(data), share))
        data[places] = random.integers(256, size=len(places))

    with (
        java(classes, "Holders", f"-XX:+Use{collector}GC", version=version) as process,
        taking.in_process(process.pid) as (job, files),
    ):
        assert held(job.run(files).snapshot) == HELD
        for share in [1e-3, 1e-4, 1e-5] * 10:
            with monkeypatch.context() as patch:
                damage(patch, partial(scramble, share))
                assert job.run(files).snapshot.rss_bytes


@long
@pytest.mark.parametrize("version", [21, 25])
def test_the_frames_of_virtual_threads_hold_objects(classes, version):
    with java(classes, "Parked", version=version) as process:
        found = taking.memory(process.pid)
    assert [t["objects"] for t in found["types"] if t["type"] == "shop.Parked$Request"] == [1000]
    assert taking.holder(found, "shop.Parked.WAITING")["bytes"] > 1000 * 2000


def growing(pid, folder):
    result = profiling.ebpfprof("leaks", pid, "--json", "--no-web", "-o", folder / "profile")
    return [each for each in json.loads(result.stdout)["leaks"] if each["verdict"] == "growing"]


@long
@pytest.mark.parametrize("scene", ["leak", "sound"])
@pytest.mark.parametrize(
    ("version", "collector"), [*((17, each) for each in COLLECTORS), (21, "G1"), (25, "G1")]
)
def test_exactly_the_leak_of_a_busy_service_is_growing(
    classes, tmp_path, version, collector, scene
):
    needs.root()
    flag = f"-XX:+Use{collector}GC"
    with java(classes, "Service", flag, version=version, arguments=[scene]) as service:
        began = time.monotonic()
        found = growing(service.pid, tmp_path)
        orders_a_second = int(ask(service, "\n")) / (time.monotonic() - began)
    expected = [("shop.Service.AUDITED", "shop.Service$Order", "managed")] * (scene == "leak")
    assert [(each["held_by"], each["type"], each["heap"]) for each in found] == expected
    # The order, its lines, its customer's string and that string's bytes, and the list's slot.
    order_bytes = 24 + 416 + 24 + 40 + 4
    for each in found:
        assert each["bytes_per_second"] == pytest.approx(orders_a_second * order_bytes, rel=0.2)


@contextlib.contextmanager
def busy_tomcat(folder, keeps_cookie):
    """Debian's tomcat10, with tomcat10-user and tomcat10-examples, under a steady load."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    subprocess.run([needs.tool("tomcat10-instance-create"), "-p", str(port), folder], check=True)
    settings = folder / "conf/server.xml"
    text = settings.read_text().replace('<Server port="8005"', '<Server port="-1"')
    settings.write_text(text.replace(f'port="{port}"', f'port="{port}" address="127.0.0.1"'))
    shutil.copytree(needs.file("/usr/share/tomcat10-examples/examples"), folder / "webapps/ROOT")
    pages = "/servlets/servlet/SessionExample", "/jsp/jsp2/el/basic-arithmetic.jsp", "/index.html"
    done = threading.Event()

    def load():
        headers = {}
        for page in itertools.takewhile(lambda _: not done.wait(0.01), itertools.cycle(pages)):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", page, headers=headers)
                response = connection.getresponse()
                assert response.read() and response.status == 200
            if keeps_cookie and (cookie := response.getheader("Set-Cookie")):
                headers = {"Cookie": cookie.partition(";")[0]}

    command = [needs.file("/usr/share/tomcat10/bin/catalina.sh"), "run"]
    environment = os.environ | {"CATALINA_BASE": str(folder)}
    with profiling.started(command, env=environment, stderr=subprocess.PIPE) as process:
        assert any("Server startup" in line for line in process.stderr)
        (client := threading.Thread(target=load)).start()
        try:
            yield process
            assert client.is_alive()
        finally:
            done.set()
            client.join()


@long
@pytest.mark.parametrize("keeps_cookie", [True, False])
def test_tomcat_grows_only_by_abandoned_sessions(tmp_path, keeps_cookie):
    needs.root()
    with busy_tomcat(tmp_path / "tomcat", keeps_cookie) as process:
        found = growing(process.pid, tmp_path)
    expected = [] if keeps_cookie else [("sessions", "org.apache.catalina.session.StandardSession")]
    assert [(each["held_by"].rpartition(".")[2], each["type"]) for each in found] == expected
