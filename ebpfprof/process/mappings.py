"""Decides what code lies in a mapping that the kernel has reported."""

from ebpfprof.kernel.sideband import Mapped
from ebpfprof.process.binaries import Binaries
from ebpfprof.process.space import AddressSpace, Mapping


def identify(mapped: Mapped, space: AddressSpace, binaries: Binaries) -> list[Mapping]:
    """`space` is what the process had mapped until then."""
    binary = binaries.behind(mapped)
    origin = mapped.start - mapped.offset if binary else 0
    return [Mapping(mapped.start, mapped.end, origin, binary)]
