"""What a comparison of two recordings cannot see, or may get wrong."""

from collections import Counter
from collections.abc import Iterator

from ebpfprof.analysis.gc import Gc
from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.analysis.matching import Matching
from ebpfprof.common import text
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.tree import CallTree

_WORTH_SAYING = 0.05
_HEAP_PROFILES = ("alloc_", "inuse_")


def counts_exactly(recording: Recording, profile: str) -> bool:
    """Whether the profile's amounts follow from the work done, whatever the machine's speed."""
    return profile.startswith(_HEAP_PROFILES) and not Heap(recording).accuracy.from_windows


def gaps(recording: Recording, profile: str, side: str) -> Iterator[str]:
    """What one side did not record."""
    if not recording.finished:
        length = text.duration(recording.duration_ns)
        yield f"Only the first {length} is in {side}: it is unfinished."
    if profile.startswith(_HEAP_PROFILES) and (caveat := Heap(recording).accuracy.caveat):
        yield (
            f"In {side} the heap was watched in windows, so its amounts are {caveat}."
            " Record with --heap exact to compare them."
        )
    if profile.startswith("inuse_") and (left := Heap(recording).total.left_bytes):
        yield (
            f"In {side}, {text.size(left)} stopped counting as live without being freed, at an"
            " exit, a switch or a restart. Compare times before those."
        )
    if profile == "gc_pause" and (coverage := Gc(recording).least_coverage) is not None:
        yield (
            f"In {side} collections were watched {text.percent(coverage)} of the time."
            " Record with --max-overhead off to compare them."
        )


def blind_spots(matching: Matching, tree: CallTree) -> Iterator[str]:
    """The modules of this tree whose functions count as one."""
    weights: Counter[str] = Counter()
    for label, own, _ in tree.functions():
        if label.kind in ("native", "interpreter") and matching.is_lumped(label):
            weights[matching.module(label.module)] += own
    for module, weight in weights.most_common():
        if (share := weight / max(int(tree.total[0]), 1)) >= _WORTH_SAYING:
            why = "is stripped on one side" if module in matching.uneven else "is stripped"
            yield (
                f"{module} {why}, so {text.percent(share)} of the total counts as one function."
                " Give both builds debug symbols to see into it."
            )
