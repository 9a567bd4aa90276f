"""What the user asked to be collected."""

from dataclasses import dataclass

from ebpfprof.allocators.declaration import Declaration


@dataclass(frozen=True)
class Settings:
    hz: int = 99
    unwind: str = "auto"
    max_overhead: float | None = 0.03
    """A share of the target's time; None for no limit."""
    heap: str = "sampled"
    gc: bool = True
    off_cpu: bool = False
    locks: bool = False
    calls: tuple[str, ...] = ()
    pools: tuple[Declaration, ...] = ()
