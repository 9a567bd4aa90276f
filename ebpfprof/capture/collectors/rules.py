"""The config file's rules, which switch collectors on or off for the processes that match."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

LABELS = ("name", "cgroup", "unit", "container")


class Rule(NamedTuple):
    patterns: dict[str, str]
    """Globs by label. The rule applies to a process that matches all of them."""
    switches: dict[str, bool]

    def matches(self, labels: Mapping[str, str]) -> bool:
        patterns = self.patterns.items()
        return all(key in labels and fnmatchcase(labels[key], glob) for key, glob in patterns)


def ruling(rules: Sequence[Rule], switch: str, labels: Mapping[str, str]) -> bool | None:
    """The value from the last matching rule that sets this switch."""
    relevant = (rule for rule in reversed(rules) if switch in rule.switches)
    return next((rule.switches[switch] for rule in relevant if rule.matches(labels)), None)
