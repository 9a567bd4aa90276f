"""Files on a FUSE mount that answers: they serve like local ones, and are let go of."""

import os
import shutil
import subprocess
import time

import pytest

from ebpfprof.common.remote.mounts import leads_to_remote
from tests import fuse, needs, profiling
from tests.unit.worker.naming import run


@pytest.fixture
def mount(build, tmp_path):
    """Its library is stripped, and has a debug file beside it."""
    (source := tmp_path / "source").mkdir()
    library = source / "libfar.so"
    shutil.copy(build("remote_library.c", "-shared", "-fPIC"), library)
    shutil.copy(build("remote_user.c"), source / "user")
    run("objcopy", "--only-keep-debug", library, f"{library}.debug")
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={library}.debug", library)
    with fuse.mounted(source, tmp_path / "far") as mount:
        yield mount


def test_they_have_names_and_probes(mount, tmp_path):
    command = [mount.point / "user", mount.point / "libfar.so"]
    flags = [*profiling.CPU_ONLY, "--calls", "grind", "--hz", "999"]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        print(".", end="", file=target.stdin, flush=True)
        target.stdout.read(1)
        flags = [*flags, "--no-web"]
        with profiling.attached(tmp_path / "out", target.pid, flags=flags) as profile:
            target.communicate("s")
    assert profile.under("main", "serve", "grind")
    assert [(row["calls"], row["timed"]) for row in profile.report["calls"]] == [(100, 100)]


def test_a_command_among_them_is_probed_from_its_start(mount, tmp_path):
    command = [mount.point / "user", mount.point / "libfar.so"]
    flags = [*profiling.CPU_ONLY, "--calls", "own_work"]
    profile = profiling.run(tmp_path / "out", command, flags, input="...")
    assert profile.report["calls"][0]["calls"] >= 3


def test_a_perf_map_among_them_is_read(mount, tmp_path):
    script = "function spin() { for (let i = 0; i < 1e6; i++); } "
    script += "while (process.cpuUsage().user < 2e6) spin();"
    own_tmp = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /tmp && exec "$@"', mount.point]
    command = [*own_tmp, needs.tool("node"), "--no-turbo-inlining", "-e", script]
    profile = profiling.run(tmp_path / "out", command)
    assert list(mount.point.glob("perf-*.map")) and profile.share("spin") > 0.3


@pytest.mark.parametrize("kind", ["fuse", pytest.param("tmpfs", marks=pytest.mark.long)])
def test_it_can_be_unmounted_once_the_process_that_used_it_is_gone(mount, tmp_path, kind):
    if kind == "tmpfs":
        assert mount.unmount()
        run("mount", "-t", "tmpfs", "none", mount.point)
        shutil.copytree(tmp_path / "source", mount.point, dirs_exist_ok=True)
    script = (
        'read go; (echo s; sleep 2; echo s) | "$0/user" "$0/libfar.so" >/dev/null; echo; read go'
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        profiling.started(["sh", "-c", script, mount.point], **pipes) as parent,
        profiling.attached(tmp_path / "out", parent.pid, flags=["--no-web"]) as profile,
    ):
        print(file=parent.stdin, flush=True)
        parent.stdout.readline()
        deadline = time.monotonic() + 100
        while not mount.unmount():
            assert time.monotonic() < deadline
            time.sleep(0.5)
        assert profile.process.poll() is None
    assert profile.under("main", "own_work")


def test_a_path_is_known_to_lead_there_without_asking_the_server(mount, tmp_path):
    (tmp_path / "link").symlink_to("far/deep/er")
    (tmp_path / "absolute").symlink_to("/far")
    (tmp_path / "loop").symlink_to("loop")
    root = os.open(tmp_path, os.O_PATH)
    with mount.hung():
        remote = ["far", "far/libfar.so", "link/x", "source/../far/x"]
        assert all(leads_to_remote(f"{tmp_path}/{path}") for path in remote)
        assert all(leads_to_remote(f"/../{path}", root) for path in (*remote, "absolute/x"))
        assert not any(leads_to_remote(f"/{p}", root) for p in ("source/user", "loop", "no/far"))
    os.close(root)
