"""Queries to a profiler that is recording."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests import profiling
from tests.unit.server.client import ask

DEAREST = ["/export/html", "/api/diff?a_to=1", "/api/timeline?bucket=0.001", "/export/pprof"]


def test_a_stream_of_the_dearest_queries_costs_no_sample(build, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"WAIT": "1"}}
    flags = [*profiling.CPU_ONLY, "--hz", "9999", "--listen", "127.0.0.1:0"]
    with (
        profiling.started([build("lifecycle.c"), 1.5, "threads"], **pipes) as target,
        profiling.started(["sleep", "inf"]) as keeps_the_profiler_alive,
    ):
        target.stdout.readline()
        pids = target.pid, keeps_the_profiler_alive.pid
        with profiling.attached(tmp_path / "run", *pids, flags=flags) as profile:
            server = SimpleNamespace(port=int(re.search(r":(\d+)/", profile.banner)[1]))

            def keep_asking(path):
                statuses = {ask(server, path).status}
                while target.returncode is None:
                    statuses.add(ask(server, path).status)
                return statuses

            with ThreadPoolExecutor(len(DEAREST)) as clients:
                asked = clients.map(keep_asking, DEAREST)
                truth = float(target.communicate("\n")[0])
                assert list(asked) == [{200}] * len(DEAREST)
    assert profile.report["cpu"]["lost"] == 0
    assert profile.stacks.total() / 1e9 == pytest.approx(truth, rel=0.1)
