"""What the unit and the integration tests of test_worker.py share."""

from pathlib import Path

import pytest

from ebpfprof.worker.client import Worker
from tests.unit.worker import odd_jobs


@pytest.fixture
def worker():
    with Worker(memory_bytes=256 << 20, job_files=[Path(odd_jobs.__file__)]) as worker:
        yield worker
