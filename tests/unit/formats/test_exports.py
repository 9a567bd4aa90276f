import json
import os
import pty
import subprocess
import sys

import pytest

from tests import synthetic
from tests.synthetic import Frame, Sample, ebpfprof
from tests.unit.formats.exported import svg_boxes
from tests.unit.formats.pprof_reading import parse_pprof
from tests.unit.recording import oracle


@pytest.mark.parametrize("seed", range(3))
def test_pprof_ids_count_from_one_in_order_as_parca_demands(tmp_path, seed):
    library_first = Sample([Frame("start", "libc.so.6"), "main"], time=9)
    unselected = Sample("elsewhere;entirely", pid=7)
    samples = [unselected, library_first, *oracle.random_samples(seed)]
    path = synthetic.write(tmp_path / "r", samples)
    pids = tuple({sample.pid for sample in samples} - {7})
    profile = parse_pprof(synthetic.export(path, "pprof", pids=pids))
    for table in (profile.mapping, profile.location, profile.function):
        assert [entry.id for entry in table] == list(range(1, len(table) + 1))
    used = {location for sample in profile.sample for location in sample.location_id}
    assert used == {location.id for location in profile.location}


def test_a_level_is_of_one_moment_and_a_sum_is_of_its_range(tmp_path):
    samples = [Sample("main", 1, 7200, profile=name) for name in ("inuse_space", "alloc_space")]
    path = synthetic.write(tmp_path / "r", samples, duration=7300)
    for name, expected in ("inuse_space", (7250, 0)), ("alloc_space", (50, 7200)):
        data = synthetic.export(
            path, "pprof", profile=name, start_ns=50 * 10**9, end_ns=7250 * 10**9
        )
        profile = parse_pprof(data)
        assert (profile.time_nanos / 1e9 - 1_700_000_000, profile.duration_nanos / 1e9) == expected


def test_svg_draws_weights_to_scale(tmp_path):
    path = synthetic.write(tmp_path / "r", [("main;a", 250), ("main;b", 750)])
    everything, _, _, a, b = svg_boxes(synthetic.export(path, "svg"))
    assert (a[0], b[0]) == ("a in app (250 ns, 25.00%)", "b in app (750 ns, 75.00%)")
    width = float(everything[2]["width"])
    assert float(a[2]["width"]) == pytest.approx(width / 4, abs=1)
    assert float(b[2]["x"]) - float(a[2]["x"]) == pytest.approx(width / 4, abs=1)
    assert int(a[2]["y"]) > int(everything[2]["y"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "app;early 1\napp;late 2\ndb;other 4\n"),
        ("--profile cpu --format folded --pid 9", "db;other 4\n"),
        ("--thread io", "app;late 2\n"),
        ("--thread 2 --thread 9 -o -", "app;late 2\ndb;other 4\n"),
        ("--from 0.5 --to 2.5 --lines", "app;early (a.c:4) 1\n"),
    ],
)
def test_filters(recording, flags, expected):
    assert ebpfprof("export", recording, *flags.split()) == (0, expected, "")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--pid 5", "It has 1 (app), 9 (db)."),
        ("--pid 1 --thread db", "It has 1 (app), 2 (io)."),
        ("--profile cpus", "has cpu."),
        ("--profile offcpu", "--off-cpu"),
        ("--from 9", "lasts 3.00 s"),
        ("--from 2 --to 1", "range is empty"),
        ("--to soon", "not a duration"),
    ],
)
def test_a_filter_that_cannot_match_says_what_there_is(recording, flags, expected):
    status, out, err = ebpfprof("export", recording, *flags.split())
    assert (status != 0, out, len(err.splitlines())) == (True, "", 2)
    assert expected in err


def test_an_empty_result_is_pointed_out(recording):
    status, out, err = ebpfprof("export", recording, "--pid", 9, "--to", 1)
    assert (status, out) == (0, "")
    assert "between 2.50 s and 2.50 s" in err


def test_output_files(recording, tmp_path):
    out = tmp_path / "out.json"
    assert ebpfprof("export", recording, "-o", out) == (0, "", "")
    assert json.loads(out.read_text())["exporter"] == "ebpfprof"
    assert "--force" in ebpfprof("export", recording, "-o", out)[2]
    assert ebpfprof("export", recording, "-o", out, "--force", "--format", "folded")[0] == 0
    assert out.read_text().startswith("app;early 1\n")
    assert "recording itself" in ebpfprof("export", recording, "-o", recording, "--force")[2]
    assert ebpfprof("export", recording, "-o", os.devnull)[0] == 0
    assert sorted(os.listdir(tmp_path)) == ["out.json", "r"]


def test_no_binary_to_a_terminal_and_no_noise_from_a_closed_pipe(recording):
    def export_to(descriptor, *flags):
        command = [sys.executable, "-m", "ebpfprof", "export", recording, *flags]
        try:
            return subprocess.run(command, stdout=descriptor, stderr=subprocess.PIPE, text=True)
        finally:
            os.close(descriptor)

    controller, terminal = pty.openpty()
    assert "would garble the terminal" in export_to(terminal, "--format", "pprof").stderr
    os.close(controller)
    reader, writer = os.pipe()
    os.close(reader)
    assert export_to(writer).stderr == ""


def test_a_range_that_ends_at_zero_is_empty_and_not_the_whole(tmp_path):
    path = synthetic.write(tmp_path / "r", [("main;secret", 10**9)], duration=5)
    assert b"0 ns in 0 ns" in synthetic.export(path, "svg", end_ns=0)


def test_an_extension_that_names_no_format_is_pointed_out(tmp_path):
    path = synthetic.write(tmp_path / "r", [("main", 7)])
    status, _, err = synthetic.ebpfprof("export", path, "-o", tmp_path / "cpu.png")
    assert (status, err.startswith("cpu.png gets folded stacks")) == (0, True)
