"""What the unwinder needs of a binary."""

from collections.abc import Sequence

import msgspec

from ebpfprof.common.files import Segment
from ebpfprof.common.unwind_rules import UnwindTable
from ebpfprof.worker.job import Job


class BinaryInfo(msgspec.Struct):
    segments: list[Segment]
    build_id: str
    debug_link: str
    debug_link_crc: int
    may_be_split: bool = False
    """Its debug info may lie in .dwo files."""


class DescribeBinary(Job[BinaryInfo]):
    """Files: the binary."""

    urgent = cacheable = True

    def run(self, files: Sequence[int]) -> BinaryInfo:
        from ebpfprof.worker.elf.file import ElfFile

        elf = ElfFile(files[0])
        link, split = elf.debug_link or ("", 0), bool(elf.section_header(".debug_addr"))
        return BinaryInfo(elf.segments, elf.build_id, *link, split)


class BuildTable(Job[UnwindTable]):
    """Files: the binary, then what may be its debug files."""

    urgent = cacheable = True
    seconds = 30.0

    def run(self, files: Sequence[int]) -> UnwindTable:
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.symbolize.sources import DebugId, matching
        from ebpfprof.worker.unwind import unwind_table

        elf = ElfFile(files[0])
        return unwind_table(elf, next(matching(DebugId.of(elf), files[1:]), None))
