"""Debian's redis and haproxy on a loopback port, and steady load for them."""

import contextlib
import subprocess
import time

from tests import needs, profiling
from tests.integration.stacks.test_real_programs import HAPROXY
from tests.ports import free_port, wait_until_listening

_SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextlib.contextmanager
def serving(name, folder, env=None, prefix=()):
    """Yields the PID and the port."""
    port = free_port()
    if name == "redis":
        command = [needs.tool("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", ""]
    else:
        (folder / "haproxy.cfg").write_text(HAPROXY.format(port=port))
        # Without its pools, which would keep it from calling malloc at all.
        command = [
            needs.tool("haproxy"),
            "-db",
            "-dMno-cache,no-global",
            "-f",
            folder / "haproxy.cfg",
        ]
    with profiling.started([*prefix, *command], env=env, cwd=folder, **_SILENT) as process:
        wait_until_listening(process, port)
        yield process.pid, port


def redis_load(port, requests, *more):
    flags = ["-p", port, "-n", requests, "-c", 16, "-P", 8, "-r", 10000]
    request = ["set", "key:__rand_int__", "__rand_int__" + "x" * 80]
    return [needs.tool("redis-benchmark"), *flags, *more, *request]


@contextlib.contextmanager
def loaded(name, port):
    if name == "redis":
        command = redis_load(port, 2 * 10**9)
    else:
        command = [needs.tool("wrk"), "-t1", "-c16", "-d1h", f"http://127.0.0.1:{port}/"]
    with profiling.started(command, **_SILENT):
        time.sleep(1)
        yield
