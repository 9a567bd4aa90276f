"""What the user asked to be collected."""

from collections.abc import Mapping
from typing import Self, TypeVar, cast

import msgspec
from msgspec.structs import asdict, replace

from ebpfprof.common.collector_spec import Flag, is_on
from ebpfprof.common.collectors import flags

T = TypeVar("T")

DEFAULT_OVERHEAD = 0.03


class Settings(msgspec.Struct, frozen=True):
    hz: int = 99
    unwind: str = "auto"
    max_overhead: float | None = DEFAULT_OVERHEAD
    """A share of the target's time; None for no limit."""
    leak_hunt: bool = False
    """For `leaks`: the heap's windows are longer, and an idle target gets some too."""
    flags: Mapping[str, object] = {}
    """The values of the collectors' flags. Read one as `settings[HEAP]`."""

    def __getitem__(self, flag: Flag[T]) -> T:
        return cast(T, self.flags.get(flag.name, flag.default))

    def with_switches_on(self) -> Self:
        off = (flag for flag in flags() if flag.switch and not is_on(self[flag]))
        turned_on = {flag.name: flag.choices[1] if flag.choices else True for flag in off}
        return replace(self, flags={**self.flags, **turned_on})

    def stored(self) -> dict[str, object]:
        """As a recording keeps them."""
        general = {name: value for name, value in asdict(self).items() if name != "flags"}
        return general | {flag.name: self[flag] for flag in flags()}
