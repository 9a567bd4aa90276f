"""Snapshots of CPython, against its own figures."""

import json

import pytest

from tests.integration.runtimes import interpreters
from tests.integration.snapshots import taking

COUNT = 1000
HELD = {
    "shop.orders.PENDING": "InGlobal",
    "__main__.Server.registry": "InClass",
    "__main__.server.pending": "InAttribute",
    "__main__.materialised.sessions": "InInstanceDict",
    "__main__.materialised[]": "UnderData",
    "__main__.slotted.second": "InSlot",
    "__main__.closure.<closure>.seen": "InClosure",
    "__main__.with_default.<defaults>.memo": "InDefault",
    "__main__.unbounded.<lru_cache>": "InCache",
    "__main__.bounded.<lru_cache>": "InBoundedCache",
    "__main__.QUEUE": "InDeque",
    "__main__.SET": "InSet",
    "__main__.TUPLE": "InTuple",
    "__main__.ORDERED": "InOrdered",
    "__main__.LOCAL.buffer": "InThreadLocal",
    "__main__.generator.<locals>.batch": "InGenerator",
    "__main__.consume.<locals>.backlog": "InTask",
    "__main__.main.<locals>.batch": "InFrame",
    "__main__.TEXTS": "str",
}


def counts(holder):
    return {each.name: each.objects for each in holder.types}


@pytest.mark.parametrize("minor", interpreters.PYTHONS)
def test_each_way_of_holding_is_named(minor):
    command = [interpreters.python(minor), taking.PROGRAMS / "python_holders.py"]
    with taking.ready(command) as process, taking.in_process(process.pid) as (job, files):
        job.run(files)
        snapshot = job.run(files).snapshot
    holders = {each.path: each for each in snapshot.holders}
    for path, kind in HELD.items():
        assert counts(holders[path])[kind] == pytest.approx(COUNT, rel=0.01), path
    (heap,) = (each for each in snapshot.heaps if each.managed)
    blocks = json.loads(process.first_line)["blocks"]
    assert heap.allocated_objects == pytest.approx(blocks, rel=0.05)
