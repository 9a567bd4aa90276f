import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ebpfprof.common import privileges
from ebpfprof.worker.client import Worker
from tests import needs
from tests.unit.worker import odd_jobs
from tests.unit.worker.naming import nm, split

CAPABILITY_SETS = ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb")


def python(code, *arguments, **options):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, **options
    )


def test_it_is_nobody_without_capabilities(monkeypatch):
    needs.root()
    monkeypatch.setenv("A_SECRET", "1")
    with Worker(job_files=[Path(odd_jobs.__file__)]) as worker:
        status = worker.call(odd_jobs.Status(), [])
        assert os.getsid(worker.pid) == worker.pid
        assert os.stat(f"/proc/{worker.pid}/mem").st_uid == 0  # It is not dumpable.
    assert status["Uid"].split() == [str(privileges.nobody().uid)] * 4
    assert status["Gid"].split() == [str(privileges.nobody().gid)] * 4
    assert (status["Groups"], status["NoNewPrivs"]) == ("", "1")
    assert {int(status[name], 16) for name in CAPABILITY_SETS} == {0}
    assert "A_SECRET" not in status["environment"]


def test_root_can_stay_root_without_capabilities():
    needs.root()
    code = (
        "from ebpfprof.common.privileges import *; become(None); os.system('cat /proc/self/status')"
    )
    status = dict(line.split(":", 1) for line in python(code).stdout.splitlines())
    assert status["Uid"].split() == ["0"] * 4
    assert {int(status[name], 16) for name in CAPABILITY_SETS} == {0}


@pytest.mark.parametrize(
    ("uid", "name"),
    [("65534", "nobody"), ("54321", "54321"), ("0", None), ("-1", None), ("", None)],
)
def test_the_caller_of_sudo(monkeypatch, uid, name):
    needs.root()
    monkeypatch.setenv("SUDO_UID", uid)
    monkeypatch.setenv("SUDO_GID", "100")
    caller = privileges.sudo_caller()
    assert (caller and caller.name) == name


def test_an_installation_that_only_root_can_read(build, tmp_path):
    """The worker runs the caller's copy, imports nothing late, and nothing from its folder."""
    needs.root()
    tmp_path.chmod(0o700)
    half_written = shutil.ignore_patterns("*.pyc.*")  # by another test's Python
    shutil.copytree(needs.REPOSITORY / "ebpfprof", tmp_path / "ebpfprof", ignore=half_written)
    program = build("names_sample.c", "-g")
    stripped, debug = split(program, tmp_path, "--compress-debug-sections=zstd")
    code = """if True:
        import os, sys, numpy
        from ebpfprof.worker.client import Worker
        from ebpfprof.worker.jobs.symbolize import SymbolizeAddresses, SymbolizeKernel
        jobs, address, *paths = sys.argv[1:]
        sys.path.append(os.path.dirname(jobs))
        from odd_jobs import Status
        assert not {"elftools", "symbolic", "pycxxfilt"} & sys.modules.keys()
        assert sys.modules["ebpfprof"].__file__.startswith(os.getcwd())
        open("pycxxfilt.py", "w").write("raise SystemExit")
        with Worker(job_files=[jobs]) as worker:
            before = worker.call(Status(), [])["modules"]
            addresses = numpy.arange(int(address), -1, -1, dtype="i8").astype("u8")
            files = [os.open(path, os.O_RDONLY) for path in paths]
            print(worker.call(SymbolizeAddresses("m", addresses), files).symbols[0][0].file)
            worker.call(SymbolizeKernel([1], ["_ZN1a1bEv"]), []).symbols
            assert worker.call(Status(), [])["modules"] == before
    """
    address = str(nm(program)["main"][0])
    result = python(code, odd_jobs.__file__, address, stripped, debug, cwd=tmp_path)
    assert result.stderr == ""
    assert result.stdout.endswith("names_sample.c\n")
