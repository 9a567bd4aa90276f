"""The collectors that `ebpfprof system` can switch on and off for each process."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

SwitchName = Literal["heap", "gc", "off_cpu", "locks"]
SWITCHES: tuple[str, ...] = get_args(SwitchName)
KEPT_CHANGES = 50
"""Of each switch of each process, the recording keeps this many of the latest."""


def default_switches(settings: Mapping[str, Any]) -> dict[str, bool]:
    """How they stand for a process of which no rule speaks. Each is named as its setting is."""
    return {switch: settings.get(switch) not in (None, False, "off") for switch in SWITCHES}
