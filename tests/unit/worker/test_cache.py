import os
from pathlib import Path

import pytest

import ebpfprof
from ebpfprof.common import cache
from ebpfprof.worker.client import Worker
from ebpfprof.worker.client.cache import ResultCache
from tests.unit.worker import odd_jobs
from tests.unit.worker.odd_jobs import Once


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setattr(cache, "trusted_folder", lambda: folder)
    return folder


@pytest.fixture(params=[100, 1 << 20], ids=["small", "large"])
def file(request, tmp_path):
    with open(tmp_path / "binary", "w+b", buffering=0) as file:
        file.truncate(request.param)
        yield file.fileno()


def test_a_later_run_needs_no_process(worker, file):
    result = worker.call(Once(), [file])
    with Worker(job_files=[Path(odd_jobs.__file__)], on_demand=True) as later:
        assert later.cached(Once(), [file]) == later.call(Once(), [file]) == result
        assert later.pid is None


def test_other_fields_or_contents_are_a_miss(worker, file):
    results = {worker.call(Once(), [file]), worker.call(Once(tag=1), [file])}
    os.pwrite(file, b"other", 0)
    assert len(results | {worker.call(Once(), [file])}) == 3


def test_failures_and_results_of_a_changing_file_are_not_kept(worker, file, folder):
    assert "ValueError" in worker.call(Once(tag=-1), [file]).reason
    assert isinstance(worker.call(Once(), [file, file]), bytes)
    assert list(folder.iterdir()) == []


def test_only_our_own_nameless_files_go_by_their_contents(tmp_path):
    def path_of(name):
        with open(name, "w+b", buffering=0) as file:
            file.write(b"the same")
            return ResultCache().path(Once(), [file.fileno()])

    assert path_of(os.memfd_create("vdso")) == path_of(os.memfd_create("vdso")) is not None
    assert path_of(tmp_path / "library") != path_of(tmp_path / "imitation")


def test_a_damaged_entry_is_a_miss(worker, file, folder):
    worker.call(Once(), [file])
    (entry,) = folder.iterdir()
    for damaged in (entry.read_bytes()[:-1], b"\1\0\0\0\xc1"):
        entry.write_bytes(damaged)
        assert worker.cached(Once(), [file]) is None


def test_other_code_of_the_same_size_and_time_shares_no_results(file, tmp_path, monkeypatch):
    monkeypatch.setattr(ebpfprof, "__path__", [str(tmp_path)])
    (source := tmp_path / "arch/x86_64/plt.py").parent.mkdir(parents=True)

    def path_with(code):
        source.write_text(code)
        os.utime(source, (1, 1))
        return ResultCache().path(Once(), [file])

    assert path_with("SIZE = 1") == path_with("SIZE = 1") != path_with("SIZE = 2")
