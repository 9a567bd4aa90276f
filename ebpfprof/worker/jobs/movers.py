"""Whether a binary may move a program's code."""

from collections.abc import Sequence

import msgspec

from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.job import Job

HUGE_PAGE = 2 << 20
_RUNTIMES = [runtime.code_moving for runtime in all_runtimes().values()]
_PROGRAM_MARKS = [each.program_mark for each in _RUNTIMES if each.program_mark]
# By a symbol that they export: movers that act only when an argument or a variable tells them to.
_SWITCHES = {
    **dict(each.switch for each in _RUNTIMES if each.switch),
    "hugetlbfs_unlinked_fd": r"HUGETLB_(FORCE_)?ELFMAP=",
}


class MoverSigns(msgspec.Struct, frozen=True):
    large: bool = False
    """Its code can fill a huge page."""
    dynamic: bool = False
    ordinary: bool = False
    """A program that is large and maps memory only because of its language's runtime."""
    switch: str = ""
    """It moves code if this regular expression matches the process's settings."""
    replaces_code: bool = False
    maps_files_as_code: bool = False
    may_make_code: bool = False


class FindMover(Job[MoverSigns]):
    """Files: the binary."""

    urgent = cacheable = True
    seconds = 30.0

    read_code: bool = True

    def run(self, files: Sequence[int]) -> MoverSigns:
        from ebpfprof.arch.machine_code import machine_code
        from ebpfprof.worker import movers
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.symbolize.symbol_table import SymbolTable

        elf = ElfFile(files[0])
        exported, dynamic = SymbolTable.dynamic(elf), "DT_NEEDED" in elf.dynamic

        def exports(name: str) -> bool:
            return bool(exported and exported.find(name))

        switch = next((pattern for name, pattern in _SWITCHES.items() if exports(name)), "")
        calls = machine_code().memory_calls(elf) if self.read_code and not switch else []
        return MoverSigns(
            large=sum(each.size for each in elf.segments if each.executable) >= HUGE_PAGE,
            dynamic=dynamic,
            ordinary=any(elf.section_header(mark) or exports(mark) for mark in _PROGRAM_MARKS),
            switch=switch,
            replaces_code=movers.replaces_code(calls),
            maps_files_as_code=movers.maps_files_as_code(calls),
            may_make_code=movers.may_make_code(calls, static=not dynamic),
        )
