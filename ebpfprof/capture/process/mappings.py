"""Decides what code lies in a mapping that the kernel has reported."""

from ebpfprof.capture.kernel.sideband import Mapped
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.process.code_copies import original_of
from ebpfprof.capture.process.space import AddressSpace, Mapping


def identify(mapped: Mapped, space: AddressSpace, binaries: Binaries) -> list[Mapping]:
    """`space` is what the process had mapped until then."""
    binary = binaries.for_mapping(mapped)
    # A copy in a memfd or on hugetlbfs may begin with the ELF header.
    may_be_copy = binary is None or (not mapped.offset and mapped.path.endswith(" (deleted)"))
    if may_be_copy and (original := original_of(mapped, space, binaries)):
        return [original]
    origin = mapped.start - mapped.offset if binary else 0
    return [Mapping(mapped.start, mapped.end, origin, binary)]
