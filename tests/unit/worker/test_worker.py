import ast
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from tests import descriptors, needs
from tests.unit.worker import odd_jobs


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def drain(worker):
    while worker.busy:
        select.select([worker], [], [], 0.1)
        worker.pump()


def test_large_messages_in_order_without_leaking_descriptors(worker, pipe):
    results, sizes = [], [1_000_000, 0, 3]
    with descriptors.unchanged():
        for size in sizes:
            worker.submit(odd_jobs.Double(np.arange(size, dtype=np.uint64)), pipe, results.append)
        assert results == []
        drain(worker)
    for size, result in zip(sizes, results, strict=True):
        assert np.array_equal(result, np.arange(0, 2 * size, 2))


def test_a_callback_wakes_the_loop_once_more(worker, pipe):
    """Collectors see what a callback did only when they are polled, and nothing else may happen."""
    worker.call(odd_jobs.Double(np.arange(3, dtype=np.uint64)), pipe)
    assert select.select([worker], [], [], 0)[0] == [worker]
    worker.pump()
    assert select.select([worker], [], [], 0)[0] == []


def test_an_urgent_job_overtakes_a_slow_one(worker, pipe):
    slow = []
    worker.submit(odd_jobs.Read(), [pipe[0]], slow.append)
    assert "Uid" in worker.call(odd_jobs.Status(), [])
    assert slow == []
    os.write(pipe[1], b"x")
    drain(worker)
    assert slow == [b"x"]


def test_a_stopped_worker_does_not_block_the_caller(worker):
    os.kill(worker.pid, signal.SIGSTOP)
    results = []
    worker.submit(odd_jobs.Double(np.ones(1_000_000, np.uint64)), [], results.append)
    worker.pump()
    assert worker.busy
    os.kill(worker.pid, signal.SIGCONT)
    drain(worker)
    assert results[0].sum() == 2_000_000


def test_a_crash_fails_only_the_guilty_job(worker, pipe):
    descriptor, results = worker.fileno(), {}
    worker.submit(odd_jobs.Read(), [pipe[0]], lambda result: results.update(bystander=result))
    worker.submit(odd_jobs.Crash(), [], lambda result: results.update(guilty=result))
    while not worker.restarts:
        select.select([worker], [], [], 0.1)
        worker.pump()
    os.write(pipe[1], b"x")
    drain(worker)
    assert results["bystander"] == b"x"
    assert "crashed" in results["guilty"].reason
    assert worker.fileno() == descriptor


def test_a_hang_fails_only_the_guilty_job(worker, pipe):
    bystander = []
    worker.submit(odd_jobs.UrgentRead(), [pipe[0]], bystander.append)
    assert worker.call(odd_jobs.Hang(), [pipe[0]]) == Failure("it took more than 0.2 s")
    os.write(pipe[1], b"xxx")
    drain(worker)
    assert (bystander, worker.restarts) == ([b"x"], 1)


def test_the_bystander_of_hangs_neither_fails_nor_holds_up_urgent_jobs(worker, pipe):
    bystander = []
    worker.submit(odd_jobs.Read(), [pipe[0]], bystander.append)
    for _ in range(2):
        assert worker.call(odd_jobs.UrgentHang(), [pipe[0]]) == Failure("it took more than 0.2 s")
        assert "Uid" in worker.call(odd_jobs.Status(), [])
    assert bystander == []
    os.write(pipe[1], b"xxx")
    drain(worker)
    assert bystander == [b"x"]


def test_the_memory_limit(worker):
    assert "memory" in worker.call(odd_jobs.Allocate(300 << 20), []).reason
    assert worker.call(odd_jobs.Allocate(1 << 20), []) == 1 << 20


def test_a_reply_of_the_wrong_type_is_refused(worker):
    assert "not valid" in worker.call(odd_jobs.Lie(), []).reason
    assert worker.call(odd_jobs.Allocate(1), []) == 1


def test_it_dies_with_its_parent_even_when_busy():
    code = """if True:
        import os, sys
        from ebpfprof.worker.client import Worker
        from tests.unit.worker import odd_jobs
        worker = Worker(job_files=[odd_jobs.__file__])
        worker.call(odd_jobs.Status(), [])
        worker.submit(odd_jobs.Read(), os.pipe(), print)
        worker.submit(odd_jobs.UrgentRead(), os.pipe(), print)
        print(worker.pid, flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=needs.REPOSITORY, **pipes) as parent:
        child = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
    assert select.select([child], [], [], 30)[0] == [child]
    os.close(child)


def test_what_a_parser_imports_inside_a_function_is_loaded_beforehand(worker):
    plain = set(worker.call(odd_jobs.Status(), [])["modules"].split())
    with Worker(job_files=[Path(odd_jobs.__file__)], snapshots=True) as other:
        for_snapshots = set(other.call(odd_jobs.Status(), [])["modules"].split())
    assert "ebpfprof.worker.snapshot.census" not in plain
    for folder in ("ebpfprof/arch", "ebpfprof/worker/jobs", "ebpfprof/worker/elf"):
        for path in (needs.REPOSITORY / folder).rglob("*.py"):
            loaded = for_snapshots if path.name == "snapshot.py" else plain
            functions = [
                n for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.FunctionDef
            ]
            for node in (node for function in functions for node in ast.walk(function)):
                if isinstance(node, ast.Import):
                    assert {alias.name for alias in node.names} <= loaded, path
                elif isinstance(node, ast.ImportFrom):
                    assert node.module in loaded, path
