"""The roots that hold Go's objects, and the order in which they take their turns."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I32, I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.go.heap.forms import UNTYPED, Forms
from ebpfprof.runtimes.go.heap.goroutines import Goroutines
from ebpfprof.runtimes.go.heap.graph import Graph
from ebpfprof.runtimes.go.heap.spans import rounded
from ebpfprof.runtimes.go.heap.types import Kind, Type
from ebpfprof.worker.snapshot.heap import Rank, Roots

ENDED = "goroutines that have ended"


class Tier(IntEnum):
    """All that a tier reaches is its own. The names that say most and change least come first."""

    OWN_GLOBALS = auto()
    MAIN_LOCALS = auto()
    SERVICES = auto()
    """With the program's own globals that have no name."""
    LIBRARY_GLOBALS = auto()
    GOROUTINES = auto()
    RUNTIME_GLOBALS = auto()

    def roots(self, name: Callable[[int], str], numbers: I64, objects: I64) -> Roots:
        rank = Rank.RUNTIME if self == Tier.RUNTIME_GLOBALS else Rank.NAMED
        return Roots(rank, name, numbers, objects, self)


class Variable(NamedTuple):
    """A word that may point into the heap."""

    name: str
    tier: Tier
    claim: int = UNTYPED
    users: tuple[int, ...] = ()
    """Addresses in the functions that use it, if its type is not known."""


class Pointers(NamedTuple):
    """`values[i]` was found in `variables[which[i]]`."""

    variables: Sequence[Variable]
    which: I64
    values: I64

    @property
    def tiers(self) -> I64:
        return np.array([each.tier for each in self.variables], np.int64)[self.which]

    @property
    def claims(self) -> I64:
        return np.array([each.claim for each in self.variables], np.int64)[self.which]

    def roots(self) -> Iterator[Roots]:
        known: dict[str, int] = {}
        numbers = [known.setdefault(each.name, len(known)) for each in self.variables]
        found, names, tiers = np.array(numbers, np.int64)[self.which], list(known), self.tiers
        for tier in Tier:
            yield tier.roots(names.__getitem__, found[tiers == tier], self.values[tiers == tier])


class Services:
    """A structure that is the only one of its type goes by the name of the type.

    Many goroutines may share it, and which of them is nearest changes all the time.
    """

    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._addresses: dict[int, int] = {}
        """By form. One that has had its name keeps it when others of its type come."""
        self._common: set[int] = set()

    def roots(self, graph: Graph, of_objects: np.ndarray, reached: Bools) -> Roots:
        forms, addresses = self._forms.all, graph.table.addresses
        own = np.array([f.role == Role.OWN and f.type.kind == Kind.STRUCT for f in forms])
        own &= ~np.array([form.repeats for form in forms])
        counts = np.bincount(of_objects[reached], minlength=len(forms)) * own
        self._common |= set(np.flatnonzero(counts > 1).tolist())
        objects = np.flatnonzero((counts == 1)[of_objects] & reached)
        pairs = zip(of_objects[objects].tolist(), addresses[objects].tolist(), strict=True)
        found = {form: address for form, address in pairs if form not in self._common}
        known, _ = graph.find(np.array(list(self._addresses.values()), np.int64))
        for (form, address), index in zip(self._addresses.items(), known.tolist(), strict=True):
            if index >= 0 and reached[index] and of_objects[index] == form:
                found[form] = address
        self._addresses = found
        numbers, held = np.array(list(found.items()), np.int64).reshape(-1, 2).T
        return Tier.SERVICES.roots(lambda number: forms[number].name, numbers, held)


def waiters(graph: Graph, goroutines: Goroutines, sudog: Type) -> tuple[I32, I64]:
    """The `sudog`s in the queues of channels and locks, and their goroutines."""
    likely = np.flatnonzero((graph.sizes == rounded(np.array(sudog.size))) & (graph.counts > 0))
    likely = likely[graph.words[graph.firsts[likely]] == 0].astype(np.int32)
    owners = graph.table.addresses[graph.targets[graph.firsts[likely]]]
    own, order = np.isin(owners, goroutines.structures), goroutines.structures.argsort()
    return likely[own], order[goroutines.structures.searchsorted(owners[own], sorter=order)]


def of_goroutines(goroutines: Goroutines, sudogs: I64, waiting: I64) -> Iterator[Roots]:
    statements, everyone = goroutines.statement_of, goroutines.everyone
    numbers = np.concatenate([statements, statements, statements[waiting]])
    objects = np.concatenate([goroutines.lows, goroutines.structures, sudogs])
    yield Tier.GOROUTINES.roots(goroutines.holder, numbers, objects)
    for name, held in (("runtime.allp", goroutines.processors), (ENDED, everyone)):
        yield Tier.RUNTIME_GLOBALS.roots([name].__getitem__, np.zeros_like(held), held)
