"""HotSpot, against its management beans and its log of safepoints."""

import re
import subprocess
from pathlib import Path

import pytest

from ebpfprof.runtimes.hotspot import FLAG
from tests import needs, profiling
from tests.integration.gc import absences, churn
from tests.integration.gc.observing import NO_BUDGET, Observed, assert_pauses_match

GC_SAFEPOINT = re.compile(
    r'Safepoint "(?:G1|GenCollect|ParallelGC|Z[MR]|Shenandoah).* Total: (\d+)'
)
LONG = pytest.mark.long


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("churn")


def observe(folder, compiled, rounds, *flags):
    """It is attached to before its first collection."""
    flags = [FLAG, *flags]
    path, pipes = folder / "gc.prof", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = churn.java(compiled, flags, rounds, "wait")
    with absences.recorded() as absent, profiling.started(command, **pipes) as java:
        assert java.stdout.readline() == "ready\n"
        watching = ["--no-web", "--heap", "off", *NO_BUDGET]
        with profiling.attached(path, java.pid, flags=watching) as profile:
            output, _ = java.communicate("\n")
            profile.process.wait()
        Path(f"/tmp/perf-{java.pid}.map").unlink(missing_ok=True)
    assert java.returncode == 0
    return Observed(path, output, absent=absent)


@pytest.mark.parametrize(
    "collector", ["G1", pytest.param("Serial", marks=LONG), pytest.param("Parallel", marks=LONG)]
)
def test_agrees_with_the_runtime(tmp_path, compiled, collector):
    log = tmp_path / "log"
    flags = [
        f"-XX:+Use{collector}GC",
        "-Xms128m",
        "-Xmx128m",
        "-Xmn24m",
        f"-Xlog:safepoint:file={log}",
    ]
    java = observe(tmp_path, compiled, 250, *flags)
    young, _, full = java.counts
    assert [young, full] == java.own["collections"][:: -1 if collector == "Parallel" else 1]
    assert_pauses_match(java.pauses(), list(map(int, GC_SAFEPOINT.findall(log.read_text()))))
    assert java.heap["allocated_bytes"] == pytest.approx(java.own["bytes"], rel=0.05)
    assert java.heap["heap_bytes"] == pytest.approx(java.own["heap"], rel=0.05)
    stacks = java.folded(profile="managed_space")
    for name, share in (("new Churn$Node", 0.75), ("new long[]", 0.25)):
        assert profiling.under(stacks, name).total() / stacks.total() == pytest.approx(
            share, abs=0.15
        )
    assert profiling.under(stacks, "Churn.allocate", "new Churn$Node")
    assert profiling.under(java.folded(profile="gc_pause"), "Churn.allocate")


@LONG
@pytest.mark.parametrize("collector", ["Z", "Shenandoah"])
def test_concurrent_collectors(tmp_path, compiled, collector):
    java = observe(tmp_path, compiled, 500, f"-XX:+Use{collector}GC", "-Xmx256m")
    # One of the two beans counts cycles, and the other pauses. A cycle may begin as it exits.
    cycles, pauses = sorted(java.own["collections"])
    _, concurrent, _ = java.report["gc"]
    assert 0 <= concurrent["count"] - cycles <= 1
    assert 0 <= concurrent["pauses"] - pauses <= 4


@LONG
def test_heap_above_4_gb(tmp_path, compiled):
    java = observe(tmp_path, compiled, 10, "-XX:+UseG1GC", "-Xms5g", "-Xmx5g")
    assert java.heap["heap_bytes"] == java.own["heap"] == 5 << 30


def test_a_stripped_jvm_is_not_observed(tmp_path, compiled):
    home = Path(needs.tool("java")).resolve().parent.parent
    (server := tmp_path / "jre/lib/server").mkdir(parents=True)
    for file in (home / "lib").iterdir():
        if file.name != "server":
            (server.parent / file.name).symlink_to(file)
    (server.parent.parent / "conf").symlink_to(home / "conf")
    strip = [needs.tool("strip"), "-R", ".gnu_debuglink", "-R", ".note.gnu.build-id"]
    subprocess.run([*strip, home / "lib/server/libjvm.so", "-o", server / "libjvm.so"], check=True)
    java = observe(tmp_path, compiled, 10, f"-XXaltjvm={server}")
    churn.assert_not_observed(java, "openjdk-17-dbg")
