import os
import re
import subprocess
import sys
from collections import Counter
from typing import Literal
from xml.etree import ElementTree

import msgspec
import pytest

from ebpfprof.common.symbols import Symbol
from ebpfprof.common.text import printable
from tests import needs, synthetic
from tests.integration.kernel import unfit
from tests.synthetic import HOSTILE_NAMES, Frame, Sample
from tests.unit.formats.exported import SVG, svg_boxes
from tests.unit.recording import oracle


class SpeedscopeFrame(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    file: str = ""
    line: int = 0


class SpeedscopeProfile(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    type: Literal["sampled"]
    name: str
    unit: Literal["bytes", "nanoseconds", "none"]
    start_value: int
    end_value: int
    samples: list[list[int]]
    weights: list[int]


class Speedscope(msgspec.Struct):
    """What speedscope's published schema requires."""

    schema: Literal["https://www.speedscope.app/file-format-schema.json"] = msgspec.field(
        name="$schema"
    )
    shared: dict[Literal["frames"], list[SpeedscopeFrame]]
    profiles: list[SpeedscopeProfile]


def speedscope_stacks(data):
    document, stacks = msgspec.json.decode(data, type=Speedscope), Counter()
    [profile] = document.profiles
    for frames, weight in zip(profile.samples, profile.weights, strict=True):
        stacks[";".join(document.shared["frames"][frame].name for frame in frames)] += weight
    assert profile.end_value == stacks.total()
    return stacks


def pprof(folder, data, *flags):
    (folder / "profile").write_bytes(data)
    command = [needs.tool("go"), "tool", "pprof", *flags, folder / "profile"]
    environment = os.environ | {"GOCACHE": os.environ.get("GOCACHE", str(folder / "go"))}
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout


def pprof_stacks(folder, data):
    stacks = Counter()
    for trace in re.split(r"-+\+-+\n", pprof(folder, data, "-traces", "-unit=ns"))[1:-1]:
        process = re.search(r"process: +(.*)", trace)[1]
        weight, frames = re.search(r"^ *(\d+)ns +(.*)", trace, re.M | re.S).groups()
        names = [line.strip().removesuffix(" (inline)") for line in frames.splitlines()]
        stacks[";".join([process, *reversed(names)] if names != [process] else names)] += int(
            weight
        )
    return stacks


@pytest.mark.parametrize("seed", range(6))
def test_every_format_holds_the_input(tmp_path, seed):
    samples = oracle.random_samples(seed)
    path = synthetic.write(tmp_path / "r", samples)
    filters = oracle.random_selection(seed) | {"lines": False} if seed else {}
    expected = oracle.folded(samples, **filters)
    assert speedscope_stacks(synthetic.export(path, "speedscope", **filters)) == expected
    assert pprof_stacks(tmp_path, synthetic.export(path, "pprof", **filters)) == expected
    boxes = svg_boxes(synthetic.export(path, "svg", **filters))
    assert sum(weight for _, weight, _ in boxes[:1]) == sum(expected.values())


def test_pprof_has_lines_inlining_mappings_and_labels(tmp_path):
    outer = Frame("outer", file="a.c", line=3, inlined=[Symbol("inner", "a.h", 7)], address=0x1234)
    sample = Sample([Frame("start", "libc.so.6"), outer], 64, profile="alloc_space", tid=101)
    data = synthetic.export(
        synthetic.write(tmp_path / "r", [sample]), "pprof", profile="alloc_space"
    )
    raw = pprof(tmp_path, data, "-raw")
    assert "alloc_space/bytes" in raw
    assert re.search(r"0x1234 M=1 inner a\.h:7.*\n +outer a\.c:3", raw)
    assert re.search(r"1: 0x0/0x1235/0x0 /synthetic/app 0{39}1 ", raw)
    assert "pid:[100] process:[app] thread:[app] tid:[101]" in raw


def test_hostile_names_stay_text(tmp_path):
    samples = [
        Sample([Frame(name, name, file=name, line=1)], 5, process=f"{name}!", pid=pid)
        for pid, name in enumerate(HOSTILE_NAMES, 1)
    ]
    path = synthetic.write(tmp_path / "r", samples)
    shown = [printable(name) for name in HOSTILE_NAMES]
    assert all(name.isprintable() for name in shown)
    both = {f"{name}!;{name}": 5 for name in shown}

    assert synthetic.folded(path) == {"{0}!;{0}".format(n.replace(";", ":")): 5 for n in shown}
    assert pprof_stacks(tmp_path, synthetic.export(path, "pprof")) == both
    data = synthetic.export(path, "speedscope")
    assert speedscope_stacks(data) == both
    assert b"</script" not in data

    data = synthetic.export(path, "svg")
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(data).iter()}
    assert tags == {"svg", "style", "rect", "text", "g", "title"}
    assert {title.split(" in ")[0] for title, _, _ in svg_boxes(data)} >= set(shown)


def test_a_refused_openat2_is_said_and_the_export_goes_on(recording):
    command = [
        *unfit.without_system_call(437),
        sys.executable,
        "-m",
        "ebpfprof",
        "export",
        recording,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "db;other 4" in result.stdout and result.stderr.count("openat2 is refused") == 1
