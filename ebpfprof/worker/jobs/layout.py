"""Probe sites, together with a check of the offsets that the probes are going to read at."""

from typing import TYPE_CHECKING

from msgspec import field

from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import Sources


def checked(function: str) -> str:
    """The symbol that the result has if the function uses all its offsets."""
    return f"{function} checked"


class FindCheckedSites(FindSites):
    offsets: dict[str, list[int]] = field(default_factory=dict)
    """Functions, each with offsets of fields that its code must use."""

    def search(self, elf: "ElfFile", sources: "Sources") -> Sites:
        from ebpfprof.worker.sites.operands import operands

        sites = super().search(elf, sources)
        for name, offsets in self.offsets.items():
            found = sources.find(name)
            if found and operands(elf, found.address, found.size).fields.issuperset(offsets):
                sites.symbols[checked(name)] = found.address
        return sites
