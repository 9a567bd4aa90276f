"""What a process's memory holds, as text."""

from collections.abc import Iterator

from msgspec.structs import asdict

from ebpfprof.analysis.memory.contents import MemoryContents
from ebpfprof.common import text
from ebpfprof.common.snapshots import Fate
from ebpfprof.output.report.layout import Line, Span, Style, named_row, paragraph

_PART_TITLES = {
    "files": "code and mapped files",
    "shared": "shared memory",
    "stacks": "stacks",
    "native_live": "native blocks in use",
    "native_free": "free, kept by the allocator",
    "managed_live": "managed objects",
    "managed_free": "free or garbage, kept by the runtime",
    "other": "other",
}
_LEAST_SHARE = 0.005
_WORTH_A_REMEDY = 0.2, 8 << 20


def titled_parts(memory: MemoryContents) -> list[tuple[str, int]]:
    """The largest first."""
    parts = sorted(asdict(memory.parts).items(), key=lambda part: -part[1])
    return [(_PART_TITLES[name] + _heaps_of(name, memory), size) for name, size in parts if size]


def part_lines(memory: MemoryContents, width: int) -> list[Line]:
    return [named_row(_figures(size, memory), title, width) for title, size in titled_parts(memory)]


def holder_lines(memory: MemoryContents, width: int, most: int) -> list[Line]:
    large = (row for row in memory.holders[:most] if row.bytes >= _LEAST_SHARE * memory.rss_bytes)
    return [
        named_row(_figures(row.bytes), row.held_by, width, _objects(row.objects, row.type))
        for row in large
    ]


def type_lines(memory: MemoryContents, width: int, most: int) -> list[Line]:
    large = (row for row in memory.types[:most] if row.bytes >= _LEAST_SHARE * memory.rss_bytes)
    return [named_row(_figures(r.bytes), r.type, width, _objects(r.objects)) for r in large]


def lost_sentence(memory: MemoryContents) -> str:
    kind = next((node.type for node in memory.holder_tree if node.fate == Fate.LOST), None)
    size, most = text.size(memory.lost_bytes or 0), f" The main type is: {kind}." if kind else ""
    return f"Nothing points to {size} of native blocks, so they will never be freed.{most}"


def lost_lines(memory: MemoryContents, width: int) -> list[Line]:
    sentences = [lost_sentence(memory)] if memory.lost_bytes else []
    if memory.lost_managed_bytes >= _LEAST_SHARE * memory.rss_bytes:
        size = text.size(memory.lost_managed_bytes)
        sentences.append(f"Only references that native code has leaked keep {size} of objects.")
    return paragraph(" ".join(sentences), width, Style.WARNING)


def remedies(memory: MemoryContents) -> Iterator[str]:
    share, least = _WORTH_A_REMEDY
    for heap in memory.heaps:
        if heap.free_bytes >= max(share * memory.rss_bytes, least) and heap.remedy:
            yield f"{heap.name} keeps {text.size(heap.free_bytes)} that is free. {heap.remedy}"


def advice(memory: MemoryContents, least_lost: int = 1) -> list[str]:
    """What is lost, and what is free but kept."""
    lost = [lost_sentence(memory)] if (memory.lost_bytes or 0) >= least_lost else []
    return [*lost, *remedies(memory)]


def headline(memory: MemoryContents) -> Line:
    name = Span(f"{memory.name} {memory.pid}", Style.STRONG)
    return [name, Span(f"   RSS {text.size(memory.rss_bytes)}")]


def memory_blocks(memory: MemoryContents, width: int) -> dict[str, list[Line]]:
    """By their titles."""
    return {
        "PARTS": part_lines(memory, width),
        "LOST": lost_lines(memory, width),
        "FREE": [line for remedy in remedies(memory) for line in paragraph(remedy, width)],
        "HELD": holder_lines(memory, width, 10),
        "TYPES": type_lines(memory, width, 8),
        "NOTE": [n for each in memory.problems for n in paragraph(each, width, Style.WARNING)],
    }


def _figures(size: int, whole: MemoryContents | None = None) -> str:
    share = f"{text.percent(size / whole.rss_bytes):>6}" if whole else ""
    return f"{text.size(size):>8}{share}  "


def _objects(count: int, mostly: str | None = None) -> str:
    return f"  {text.counted(count, 'object')}{f', such as {mostly}' if mostly else ''}"


def _heaps_of(part: str, memory: MemoryContents) -> str:
    kind = part.partition("_")[0]
    own = (h.name for h in memory.heaps if kind == ("managed" if h.managed else "native"))
    return f" ({names})" if (names := ", ".join(dict.fromkeys(own))) else ""
