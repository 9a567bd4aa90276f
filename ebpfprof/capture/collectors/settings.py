"""What the user asked to be collected."""

from dataclasses import dataclass

from ebpfprof.common.allocators.declaration import Declaration

DEFAULT_OVERHEAD = 0.03


@dataclass(frozen=True)
class Settings:
    hz: int = 99
    unwind: str = "auto"
    max_overhead: float | None = DEFAULT_OVERHEAD
    """A share of the target's time; None for no limit."""
    leak_hunt: bool = False
    """For `leaks`: the heap's windows are longer, and an idle target gets some too."""
    heap: str = "sampled"
    gc: bool = True
    off_cpu: bool = False
    locks: bool = False
    calls: tuple[str, ...] = ()
    pools: tuple[Declaration, ...] = ()
