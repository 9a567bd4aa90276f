"""A damaged fact costs only its own figures, and the report says so."""

import json

import msgspec
import pytest

from ebpfprof.recording.gc import GcSummary
from tests import synthetic
from tests.unit.server.client import ask, serving

CALL = dict.fromkeys(("thread", "calls", "timed", "cut", "nanoseconds", "longest", "bytes"), 1)
POOL = dict.fromkeys(("address", "allocs", "frees", "resets", "bytes", "live", "live_bytes"), 1)
FACTS = {
    ("runtime", "1.go"): {"pid": 100, "process": 1, "runtime": "go", "title": "Go"}
    | {"version": None, "problems": {}},
    ("gc", "1.go"): msgspec.to_builtins(GcSummary(100, 1, "go", "Go", 9, 9, 0, [])),
    ("erlang", "1"): {"pid": 100, "process": 1, "processes": [], "functions": []},
    ("calls", "1"): {"process": 1, "rows": [CALL | {"function": "f", "module": "app"}]},
    ("calls", "other"): {"calls": 1},
    ("pools", "1"): {"process": 1, "unbroken": True}
    | {"pools": [POOL | {"allocator": "a", "name": None, "sized": True, "untracked": 0}]},
    ("pools", "other"): {"allocs": 1},
    ("waits", "1"): {"process": 1, "longest_queued": {"1": 5}},
    ("switch", "1.heap"): {"process": 1, "collector": "heap", "changes": [[0, True]]},
    ("gap", "0"): {"start_ns": 0, "end_ns": 1},
}


def notices(path, facts):
    """Of a recording with these facts, which every view must be able to show."""
    extra = [synthetic.raw_fact(kind, key, value) for (kind, key), value in facts.items()]
    synthetic.write(path, [("main", 1)], extra=extra)
    assert synthetic.ebpfprof("report", path)[0] == 0 and synthetic.export(path, "html")
    with serving(path) as listener:
        assert ask(listener, "/metrics").status == 200
    told = json.loads(synthetic.ebpfprof("report", path, "--json")[1])["notices"]
    return [notice for notice in told if "damaged" in notice]


def test_sound_facts_are_kept(tmp_path):
    assert notices(tmp_path / "r", FACTS) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda value: {key.replace("s", "z"): item for key, item in value.items()},
        lambda value: dict.fromkeys(value, "text"),
        lambda value: value | {"process": 7} if "process" in value else {},
    ],
    ids=["keys", "types", "process"],
)
def test_damaged_facts_are_left_out_and_named(tmp_path, damage):
    told = notices(tmp_path / "r", {name: damage(value) for name, value in FACTS.items()})
    assert {notice.split("`")[1] for notice in told} == {kind for kind, _ in FACTS}
