"""The types in which `common/collectors.py` declares a collector."""

from typing import Generic, NamedTuple, TypeVar

import msgspec

T = TypeVar("T", covariant=True)


class Profile(NamedTuple):
    name: str
    unit: str
    """`nanoseconds`, `bytes` or `count`."""
    title: str
    shows: str = ""
    """Completes the dashboard's sentence "This profile shows ..."."""
    level: bool = False
    """Events are signed changes: the value at a time is their sum since the start."""


class Flag(msgspec.Struct, Generic[T], frozen=True):
    """A setting that turns collectors on.

    It is a boolean, one of `choices`, or, with a `metavar`, a tuple of repeated values.
    """

    name: str
    """Its key in the config file, in a recording's settings and in the API."""
    default: T
    help: str
    choices: tuple[str, ...] = ()
    """The first is `off`. A switch selects the second."""
    metavar: str | None = None
    reader: str | None = None
    """If the values are paths: the `module:function` that reads each file."""
    switch: str | None = None
    """The title of its switch, if `ebpfprof system` can set it for each process."""
    needs: str = "a program"
    """The kind of target that its collectors can observe."""

    @property
    def option(self) -> str:
        return f"--{'no-' if self.default is True else ''}{self.name.replace('_', '-')}"

    @property
    def enabling_options(self) -> list[str]:
        """The ways to turn it on. A flag that is on unless it is given has none."""
        if self.choices:
            return [f"{self.option} {choice}" for choice in self.choices[1:]]
        return [] if self.default is True else [self.option]


def is_on(value: object) -> bool:
    """Whether a flag with this value turns its collectors on."""
    return bool(value) and value != "off"


class CollectorSpec(NamedTuple):
    name: str
    implementation: str
    """`module:Class`, relative to `capture.collectors`. Only a run that needs it imports it."""
    flag: Flag[object] | None = None
    """A collector without a flag always runs."""
    also_runs_with: Flag[object] | None = None
    """Another collector's flag, for which this one does part of the work."""
    switchable: bool = False
    """It follows its flag's switch for each process."""
    profiles: tuple[Profile, ...] = ()
    auxiliary: tuple[Profile, ...] = ()
    """Profiles that feed the report's figures, and that no view draws."""
    adds_profiles: bool = False
    """A recording lists its profiles only once it has something for them."""
    priority: int | None = None
    """The budget pays lower numbers first. Without one, a collector gets what all others leave."""
    cap: float = 1
    """The largest share of the budget that it may use."""
    greedy: bool = False
    """It could use any amount, so up to half is reserved for collectors of lower priority."""
    earns_when_idle: bool = False
    """Under `leaks` it gets some budget even if the target uses no CPU."""
