"""A resized block goes on living, and so does the rest of a mapping that is unmapped in part."""

import pytest

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.recording.reader import Recording
from tests import profiling
from tests.integration.heap import programs
from tests.unit.system.host import wait_for

PAGE = 4096


def live(path):
    """Blocks and bytes, by function."""
    with Recording.open(path) as recording:
        heap, found = Heap(recording), {}
        for (_, stack), usage in heap.usage.items():
            blocks, size = found.get(name := heap.sites[stack].caller.function, (0, 0))
            found[name] = blocks + usage.live, size + usage.live_bytes
    return found


def test_a_partial_munmap_frees_only_its_part(build, tmp_path):
    profile, _ = programs.profiled(tmp_path, [programs.built(build, "heap_partial.c")])
    expected = {
        "both_ends": (1, 4 * PAGE),
        "middle": (2, 11 * PAGE),
        "piece_by_piece": (0, 0),
        "tail_much_later": (2, 26 * PAGE),
        "refused": (1, 16 * PAGE),
    }
    assert live(profile.path).items() >= expected.items()


@pytest.mark.long
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_windows_follow_a_buffer_that_grows_by_realloc(build, tmp_path, allocator):
    command, path = [programs.built(build, "heap_buffer.c", allocator), 200_000], tmp_path / "r"
    with (
        programs.waiting(command) as target,
        profiling.attached(path, target.pid, flags=programs.QUIET) as profile,
    ):
        programs.go(target)
        size = int(target.stdout.readline())
        wait_for(lambda: live(path).get("append") == (1, pytest.approx(size, abs=PAGE)))
    assert profile.report["heap"]["mode"] == "windowed"
