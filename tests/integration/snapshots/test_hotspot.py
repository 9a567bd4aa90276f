"""Java heaps, against what the programs hold and what `jcmd` counts."""

import re
import subprocess

import pytest

from tests import needs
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
    "(local shop.Holders$Batch).orders": 2 * 1500 + 2,
}


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    sources = taking.PROGRAMS.glob("*.java")
    subprocess.run([needs.tool("javac"), "-d", folder, *sources], check=True)
    return folder


def tool(version, name):
    """17 is Debian's. For the others: micromamba create -p TOOLS/java21 openjdk=21."""
    return (
        needs.tool(name) if version == 17 else needs.file(needs.TOOLS / f"java{version}/bin" / name)
    )


def java(classes, program, *flags, version=17, arguments=()):
    command = [tool(version, "java"), "-Xmx256m", *flags, "-cp", classes, f"shop.{program}"]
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
    assert taking.holder(found, "shop.Holders.IMAGE")["bytes"] == (5 << 20) + 16
    types = {each["type"]: (each["objects"], each["bytes"]) for each in found["types"]}
    assert types["shop.Holders$Order"] == truth["shop.Holders$Order"]
    for name, theirs in (("byte[]", "[B"), ("java.lang.Object[]", "[Ljava.lang.Object;")):
        assert types[name][1] == pytest.approx(truth[theirs][1], rel=0.05)
    total = sum(size for _, size in truth.values())
    assert found["parts"]["managed_live"] == pytest.approx(total, rel=0.05)


@pytest.mark.parametrize(("flag", "name"), [("Z", "ZGC"), ("Shenandoah", "Shenandoah")])
def test_other_collectors_are_refused(classes, flag, name):
    with java(classes, "Holders", f"-XX:+Use{flag}GC") as process:
        found = taking.memory(process.pid)
    assert [f"its collector is {name}" in problem for problem in unread(found)] == [True]
    assert found["parts"]["managed_live"] == 0
