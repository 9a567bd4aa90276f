"""Which processes get the collectors that can be switched for each."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import msgspec

SWITCH_OF = {"heap": "heap", "gc": "gc", "managed": "gc", "off_cpu": "off_cpu", "locks": "locks"}
"""By the collector's name."""


class Rule(msgspec.Struct, frozen=True):
    """Holds for the processes that match all of its patterns."""

    name: str | None = None
    cgroup: str | None = None
    unit: str | None = None
    container: str | None = None
    heap: bool | None = None
    gc: bool | None = None
    off_cpu: bool | None = None
    locks: bool | None = None

    def matches(self, labels: Mapping[str, str]) -> bool:
        patterns = {key: getattr(self, key) for key in ("name", "cgroup", "unit", "container")}
        return all(
            pattern is None or (key in labels and fnmatchcase(labels[key], pattern))
            for key, pattern in patterns.items()
        )


def ruling(rules: Sequence[Rule], switch: str, labels: Mapping[str, str]) -> bool | None:
    """What the last matching rule says of a switch."""
    said = (getattr(rule, switch) for rule in reversed(rules) if rule.matches(labels))
    return next((on for on in said if on is not None), None)
