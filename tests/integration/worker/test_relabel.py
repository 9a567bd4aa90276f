"""Debug info that is installed later improves an old recording."""

import os
import shutil

import numpy as np
import pytest

from ebpfprof.output import relabel
from ebpfprof.recording import model, query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.writer import Writer
from ebpfprof.worker.client import spawn
from ebpfprof.worker.elf.file import ElfFile
from tests.unit.worker.naming import names, nm, opened, run, split


@pytest.fixture(autouse=True)
def no_servers(monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)


def record(program, folder):
    """One sample in a static function and one in a PLT stub. The debug file is put aside."""
    stripped, debug = split(program, folder)
    debug.rename(folder / "aside")
    stub = next(row for row in run("objdump", "-d", program).split("\n") if "<puts@plt>:" in row)
    addresses = np.array([nm(program)["hidden_loop"][0], int(stub.split()[0], 16)], np.uint64)
    found = names(addresses, stripped)
    with opened(stripped) as (file,):
        identity = ElfFile(file).build_id, *ElfFile(file).debug_link
    ids, ones, keys = np.uint32([1, 2]), np.uint32([1, 1]), np.uint64([10, 11])
    writer = Writer(folder / "recording")
    for item in (
        model.Run(0, "attach", ["cpu"], {}, {}),
        model.Module(1, model.ModuleKind.NATIVE, "module", str(stripped), *identity),
        model.Process(1, 100, "sample", 0),
        model.Thread(1, 1, 100, "sample"),
        model.Frames(ids, ones, addresses),
        model.Names(1, found.source, ids, found.symbols),
        model.Stacks(keys, np.uint8([0, 0]), ones, ids),
        model.Events("cpu", np.int64([1, 2]), ones, keys, np.int64([2, 1])),
        model.Progress(10**9, finished=True),
    ):
        writer.write(item)
    writer.close()
    return stripped


def hottest(folder):
    before = (folder / "recording").read_bytes()
    with Recording.open(folder / "recording") as recording:
        relabel.improve_names(recording)
        costs = query.call_tree(recording, Selection()).functions()
    assert (folder / "recording").read_bytes() == before
    assert costs[1].label.function == "puts@plt"
    return costs[0].label.function


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_debug_file_even_when_the_binary_is_gone(build, tmp_path, build_id):
    stripped = record(build("names_sample.c", "-g", f"-Wl,--build-id={build_id}"), tmp_path)
    assert hottest(tmp_path).startswith("module+0x")
    (tmp_path / "aside").rename(f"{stripped}.debug")
    assert hottest(tmp_path) == "hidden_loop"
    stripped.unlink()
    assert hottest(tmp_path) == "hidden_loop"


def test_an_unstripped_binary_at_the_same_path(build, tmp_path):
    program = build("names_sample.c")
    shutil.copy(program, record(program, tmp_path))
    assert hottest(tmp_path) == "hidden_loop"


def test_another_build_starts_no_worker_for_a_user(build, tmp_path, monkeypatch):
    stripped = record(build("names_sample.c", "-g"), tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(spawn, "execute", lambda _: pytest.fail("a worker was started"))
    assert hottest(tmp_path).startswith("module+0x")
    for path in (stripped, f"{stripped}.debug"):
        shutil.copy(build("names_sample.c", "-g", "-no-pie"), path)
    assert hottest(tmp_path).startswith("module+0x")


def test_root_parses_no_file_itself(build, tmp_path, monkeypatch):
    program = build("names_sample.c")
    shutil.copy(program, record(program, tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(ElfFile, "__init__", lambda *_: pytest.fail("root parsed a file"))
    assert hottest(tmp_path) == "hidden_loop"


def test_another_build_without_build_ids_is_told_by_its_crc(build, tmp_path):
    stripped = record(build("names_sample.c", "-g", "-Wl,--build-id=none"), tmp_path)
    shutil.copy(build("names_sample.c", "-g", "-O1", "-Wl,--build-id=none"), f"{stripped}.debug")
    assert hottest(tmp_path).startswith("module+0x")
