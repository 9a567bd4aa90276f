"""Every program stays well within what the verifier allows."""

import os
from contextlib import closing

import pytest

from ebpfprof.capture.kernel import bpf as loader
from ebpfprof.capture.kernel.btf import OBJECTS
from ebpfprof.capture.process import procfs
from tests import needs
from tests.integration.kernel.call_chains import chains

PATHS = sorted(OBJECTS.glob("[!.]*.bpf.o"))
MOST_INSTRUCTIONS = 200_000
# The verifier skips what a setting rules out, so these turn everything on.
SETTINGS = {"watch_of_all": 2, "with_stacks": True, "may_idle": True, "class_module": 1}
SYSTEM = {"system_wide": True, "in_cgroup": True, "in_pid_namespace": True}


@pytest.mark.parametrize("mode", [{}, SYSTEM], ids=["processes", "system"])
def test_no_program_takes_a_fifth_of_the_verifiers_limit(mode, monkeypatch):
    """Loading attaches nothing, so no other process is touched."""
    needs.root()
    counts = {}

    class Counted(loader.BpfObject):
        def __init__(self, name, *arguments, **how):
            super().__init__(name, *arguments, **how)
            for each, program in self.programs.items():
                words = procfs.read(os.getpid(), f"fdinfo/{program.fd}").split()
                counts[name, each] = int(words[words.index("verified_insns:") + 1])

    monkeypatch.setattr(loader, "BpfObject", Counted)
    names = {path.name.partition(".")[0] for path in PATHS}
    with closing(loader.Bpf(**SETTINGS, **mode)) as bpf:
        for name in names - {"core"}:
            bpf.load(name)
    assert {name for name, _ in counts} == names
    assert {key: count for key, count in counts.items() if count > MOST_INSTRUCTIONS} == {}
    walking = [
        ("sampler", "walk_sample_body"),
        ("scheduler", "switch_threads"),
        ("sweep", "sweep_threads"),
    ]
    assert all(counts[key] > 5 * counts["cpu", "sample_cpu"] for key in walking)


def test_a_shared_map_takes_one_descriptor():
    needs.root()
    with closing(loader.Bpf()) as bpf:
        before = len(os.listdir("/proc/self/fd"))
        loaded = bpf.load("replay")
        own = loaded.maps.keys() - bpf.core.maps.keys()
        assert len(os.listdir("/proc/self/fd")) - before == len(own) + len(loaded.programs)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_nested_calls_fit_the_stack_of_the_oldest_kernel(path):
    found = chains(path)
    assert found
    assert [chain for chain in found if sum(size for _, size in chain) > 512] == []
    assert [chain for chain in found if len(chain) > 8] == []
