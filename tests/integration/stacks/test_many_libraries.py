"""A process with thousands of libraries, and few more descriptors than that for the profiler."""

import re
import resource
import subprocess

import pytest

from tests import profiling

FLAGS = ["--no-web", "--hz", "499", "-d", "1", "--max-overhead", "off"]


def attach(build, folder, count, descriptors):
    library = build("plugin.c", "-shared", "-fPIC", "-DNAME=alpha", "-DFRAME=8", name="alpha.so")
    for number in range(count):
        (folder / f"{number}.so").write_bytes(library.read_bytes())
    command = [build("many_libraries.c"), folder, count]
    with profiling.started(command, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        profiling.ebpfprof(
            *("attach", target.pid, "-o", folder / "run", *FLAGS),
            env={"EBPFPROF_CACHE_DIR": str(folder / "cache")},
            prefix=["setpriv", "--bounding-set=-sys_resource"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors,) * 2),
        )
    return profiling.Profile(folder / "run")


@pytest.mark.parametrize(
    "count", [600, pytest.param(5000, marks=[pytest.mark.long, pytest.mark.timeout(600)])]
)
def test_each_costs_one_descriptor_and_all_stacks_are_complete(build, tmp_path, count):
    profile = attach(build, tmp_path, count, count + 424)
    assert profile.under("alpha") == profile.under("_start", "main", "work", "alpha")
    assert profile.share("alpha") > 0.9
    assert not [notice for notice in profile.report["notices"] if ".so" in notice]


def test_those_beyond_the_limit_get_one_note(build, tmp_path):
    profile = attach(build, tmp_path, 400, 512)
    (notice,) = [notice for notice in profile.report["notices"] if "ulimit -n" in notice]
    assert 400 - 256 <= int(re.search(r"and (\d+) other files", notice)[1]) < 400
    assert not [notice for notice in profile.report["notices"] if "Too many open" in notice]
