"""Debian's own builds, which have no frame pointers, with a cold cache of tables."""

import subprocess

import pytest

from ebpfprof.capture.process import procfs
from tests import needs, profiling
from tests.ports import free_port, wait_until_listening

DWARF = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "999"]
CPU_SECONDS = 1.5
HAPROXY = """
defaults
    mode http
    timeout client 5s
frontend main
    bind 127.0.0.1:{port}
    http-request return status 200 content-type text/plain lf-string "%[uuid] %[path,sha1,hex]"
"""
PYTHON = """
import json, re, time, zlib
while time.process_time() < 2:
    text = json.dumps([{"key": str(i), "root": i**0.5} for i in range(2000)])
    zlib.compress(re.sub(r"\\d+", lambda m: m[0][::-1], text).encode())
"""
CXX = (
    "#include <map>\n#include <regex>\nint main(int, char **a) { return std::regex(a[1]).flags(); }"
)


@pytest.fixture
def cold(tmp_path):
    return {"EBPFPROF_CACHE_DIR": str(tmp_path / "cache")}


def profile_server(path, server, port, load, env):
    with profiling.started(server, stdout=subprocess.DEVNULL) as process:
        wait_until_listening(process, port)
        with profiling.attached(path, process.pid, flags=[*DWARF, "--no-web"], env=env) as profile:
            enough = procfs.cpu_nanoseconds(process.pid) + CPU_SECONDS * 1e9
            while procfs.cpu_nanoseconds(process.pid) < enough:
                subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
    return profile


def check(profile, *functions):
    cpu = profile.report["cpu"]
    print(cpu["samples"], "samples,", cpu["complete"], "complete,", cpu["truncated"])
    assert cpu["samples"] > 400
    assert cpu["complete"] / (cpu["samples"] + cpu["lost"]) >= 0.995
    assert profile.share(*functions) > 0.05


def test_haproxy_under_wrk(tmp_path, cold):
    port = free_port()
    (tmp_path / "haproxy.cfg").write_text(HAPROXY.format(port=port))
    server = [needs.tool("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg"]
    load = [needs.tool("wrk"), "-t1", "-c16", "-d1s", f"http://127.0.0.1:{port}/"]
    profile = profile_server(tmp_path / "run", server, port, load, cold)
    check(profile, "run_poll_loop", "send", "tcp_sendmsg_[k]")


def test_redis(tmp_path, cold):
    port = free_port()
    server = [needs.tool("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""]
    load = [needs.tool("redis-benchmark"), "-p", str(port), "-n", "100000", "-P", "8"]
    profile = profile_server(tmp_path / "run", server, port, [*load, "-t", "set,lpush,zadd"], cold)
    check(profile, "_start", "main", "aeMain", "processCommand")


def test_python(tmp_path, cold):
    python = needs.file("/usr/bin/python3.11")
    profile = profiling.run(tmp_path / "run", [python, "-c", PYTHON], DWARF, env=cold)
    assert profile.folded("--interpreter-frames").total() == profile.stacks.total()
    check(profile, "deflate")


def test_openssl(tmp_path, cold):
    speed = [needs.tool("openssl"), "speed", "-seconds", "1", "-bytes", "8192", "sha256", "rsa2048"]
    check(profiling.run(tmp_path / "run", speed, DWARF, env=cold), "BN_mod_exp_mont")


def test_clang(tmp_path, cold):
    compiler = [needs.tool("clang++"), "-O1", "-x", "c++", "-c", "-", "-o", tmp_path / "out.o"]
    # It cannot be asked to run for some time, so it is given a rate that suits its speed.
    hz = round(999 * profiling.shortfall(CPU_SECONDS, compiler, input=CXX))
    profile = profiling.run(tmp_path / "run", compiler, [*DWARF, "--hz", hz], env=cold, input=CXX)
    check(profile, "_start", "cc1_main", "clang::ParseAST")
