"""Which holders hold more or less in one recording than in another."""

from collections import Counter
from collections.abc import Iterator

from ebpfprof.analysis.memory.sites import is_within
from ebpfprof.common.snapshots import HOLDERS_MODULE
from ebpfprof.recording.tree import CallTree

_NEARLY_ALL = 0.8


def changed_holders(a: CallTree, b: CallTree, least: float) -> Iterator[tuple[str, int, int]]:
    """Each with its bytes in both. One whose change lies in a field of it is left out."""
    before, after = _held(a), _held(b)
    changes = {path: after[path] - before[path] for path in before | after}
    changes = {path: change for path, change in changes.items() if abs(change) >= max(least, 1)}
    for path, change in sorted(changes.items(), key=lambda item: (item[1] < 0, -abs(item[1]))):
        # A field that only one side has followed cannot be compared.
        if path.endswith("[]") or not _comparable(path, before, after):
            continue
        inner = (other for other in changes if other != path and is_within(other, path))
        fields = (o for o in inner if not o.endswith("[]") and _comparable(o, before, after))
        if not any(changes[field] / change >= _NEARLY_ALL for field in fields):
            yield path, before[path], after[path]


def _comparable(path: str, before: Counter[str], after: Counter[str]) -> bool:
    outer = (other for other in before | after if other != path and is_within(path, other))
    return bool(before[path] and after[path]) or not any(outer)


def _held(tree: CallTree) -> Counter[str]:
    sizes = Counter[str]()
    for label, _, total in tree.functions():
        sizes[label.function] += total if label.module == HOLDERS_MODULE else 0
    return +sizes
