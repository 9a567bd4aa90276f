"""One collector's BPF object, and the maps of uprobe.h that tell it of sites and windows."""

import functools
import itertools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from ebpfprof.arch import ABI, PAGE_SIZE
from ebpfprof.capture.kernel.bpf import Bpf, Program
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.kernel.uprobes import Breakpoint
from ebpfprof.capture.probes.backends import Backend, Group, ProbedFile, distinct_in_page
from ebpfprof.capture.probes.probe import CannotProbe, HitCosts, Probe
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.sites import Argument

# What `begin_probe` takes before it reads the clock.
_LOOKUP_NS = 60


class LoadOptions(NamedTuple):
    settings: Mapping[str, int] = {}
    entries: Mapping[str, int] = {}
    """The sizes of maps, where they differ from those in the C source."""
    name: str | None = None
    """The BPF object's, if it is not the collector's."""
    on_demand: frozenset[str] = frozenset()
    """Programs that are loaded only when a probe needs them."""
    ring: tuple[str, str] | None = None
    """A ring buffer to keep reading into `ProbeCollector.ring`, and the struct of its records."""


class ProbePrograms:
    """`provide` is for the main thread, the rest for the arming thread."""

    def __init__(self, bpf: Bpf, name: str, options: LoadOptions, attach_type: int) -> None:
        self._attach_type, self._on_demand = attach_type, options.on_demand
        self._load = functools.partial(bpf.load, name, options.settings, entries=options.entries)
        self.bpf = self._load(uprobe_type=attach_type, leave_out=options.on_demand)
        self._loaded = {attach_type: self.bpf.programs}
        self._registers: Any = self.bpf.types.struct("cpu_registers").fields
        self._constants, self._phases = map(self.bpf.types.enum, ("site_constant", "phase"))
        self._sites = self.bpf.maps["probe_sites"].view()
        self._free_sites = list(range(len(self._sites)))[::-1]
        self._group_ids = itertools.count(len(self._sites))
        self._indexes: dict[Probe, int] = {}
        self._files: weakref.WeakKeyDictionary[Binary, ProbedFile] = weakref.WeakKeyDictionary()
        self._groups: dict[tuple[tuple[Probe, ...], int], list[Group]] = {}
        self.windows = self.bpf.maps["windows"].view()
        self._free_slots = dict.fromkeys(range(len(self.windows)))
        self.alarms = Ring(self.bpf.maps["window_alarms"])
        self.numbers = itertools.count(1)

    def provide(self, probes: Collection[Probe]) -> None:
        """Loads their programs, which would keep the arming thread from closing windows."""
        self._programs(self._attach_type, {probe.program for probe in probes})
        for binary in {probe.binary for probe in probes}:
            if binary not in self._files and binary.original is not None:
                self._files[binary] = ProbedFile(binary.original)

    def forget_released(self) -> None:
        """Frees the sites of binaries that no target maps any more."""
        for probe in [probe for probe in self._indexes if probe.binary.fd is None]:
            self._free_sites.insert(0, self._indexes.pop(probe))
        for binary in [binary for binary in list(self._files) if binary.fd is None]:
            del self._files[binary]
        for key in [key for key in self._groups if key[0][0].binary.fd is None]:
            for group in self._groups.pop(key):
                for each in group.breakpoints:
                    self.bpf.maps["group_sites"].delete((group.id, each.offset % PAGE_SIZE))

    def add_process(self, pid: int) -> int:
        """Returns the process's slot in `windows`."""
        if not self._free_slots:
            raise CannotProbe(f"{len(self.windows)} other processes are probed already")
        # BPF looks there first.
        home = pid % len(self.windows)
        slot = home if home in self._free_slots else next(iter(self._free_slots))
        del self._free_slots[slot]
        self.windows[slot] = 0
        self.windows["alarm"][slot] = 2**64 - 1
        self.bpf.maps["window_slots"].put(pid, slot)
        if self.windows["pid"][home] == pid:  # An earlier schedule has yet to end.
            self.windows["pid"][home] = 0
        self.windows["pid"][slot] = pid
        return slot

    def remove_process(self, pid: int, slot: int) -> None:
        if self.bpf.maps["window_slots"].get(pid) == slot:
            self.bpf.maps["window_slots"].delete(pid)
        self.windows["pid"][slot] = 0
        self._free_slots[slot] = None

    def set_phase(self, slot: int, number: int, phase: Literal["CLOSED", "OPEN", "LINGER"]) -> int:
        """Returns the time at which programs began to see it."""
        self.bpf.programs["set_phase"].run(slot, number, self._phases[f"PHASE_{phase}"])
        return int(self.windows["changed"][slot])

    def last_hit(self, probe: Probe) -> int:
        """When the probe was last hit in any target, or 0."""
        index = self._indexes.get(probe)
        return 0 if index is None else int(self._sites["last_hit"][index])

    def describe(self, probes: Iterable[Probe], costs: HitCosts) -> None:
        """Makes these probes, which are those of one process, known to the programs."""
        probes = list(probes)
        entries = {(probe.binary, probe.site.offset) for probe in probes if not probe.returning}
        for probe in probes:
            if probe in self._indexes:
                continue
            if not self._free_sites:
                raise CannotProbe(f"it needs more than {len(self._sites)} probes")
            cost = costs.emulated if probe.site.emulated else costs.stepped
            if probe.returning:
                cost = costs.returning + cost * ((probe.binary, probe.site.offset) not in entries)
            self._indexes[probe] = index = self._free_sites.pop()
            self._write_site(self._sites[index], probe, cost + _LOOKUP_NS)

    def groups(self, batch: tuple[Probe, ...], backend: Backend) -> list[Group]:
        """`batch` has probes of one binary, program and kind."""
        key = batch, backend.attach_type
        if key not in self._groups:
            self._groups[key] = self._make_groups(batch, backend.attach_type)
        return self._groups[key]

    def mark(self, group: Group, pid: int, armed: bool) -> None:
        """A perf event's return probes run for every process, whatever its filter."""
        if armed:
            self.bpf.maps["armed_groups"].put((group.id, pid), 1)
        else:
            self.bpf.maps["armed_groups"].delete((group.id, pid))

    def _programs(self, attach_type: int, needed: set[str]) -> dict[str, Program]:
        loaded = self._loaded.get(attach_type, {})
        if missing := needed - loaded.keys():
            present = self.bpf.programs if attach_type == self._attach_type else ()
            leave_out = self._on_demand.union(present) - missing
            more = self._load(sharing=self.bpf, uprobe_type=attach_type, leave_out=leave_out)
            loaded = self._loaded[attach_type] = more.programs | loaded
        return loaded

    def _make_groups(self, batch: tuple[Probe, ...], attach_type: int) -> list[Group]:
        first = batch[0]
        if (file := self._files.get(first.binary)) is None:
            return []
        program = self._programs(attach_type, {first.program})[first.program].fd
        breakpoints = [Breakpoint(p.site.offset, p.site.semaphore, self._indexes[p]) for p in batch]
        if attach_type:
            return [Group(program, file, tuple(breakpoints), first.returning)]
        parts = distinct_in_page(breakpoints)
        groups = [Group(program, file, p, first.returning, next(self._group_ids)) for p in parts]
        for group in groups:
            for offset, _, index in group.breakpoints:
                self.bpf.maps["group_sites"].put((group.id, offset % PAGE_SIZE), index)
        return groups

    def _write_site(self, entry: Any, probe: Probe, cost: int) -> None:
        site = probe.site
        entry["tag"], entry["address"], entry["last_hit"] = probe.tag % 2**64, site.address, 0
        entry["cost"], entry["returning"] = cost, probe.returning
        entry["sp_moved"] = -ABI.return_address_bytes if probe.returning else site.sp_moved
        always, no_register = self._constants["UNCONDITIONAL"], self._constants["NO_REGISTER"]
        entry["condition"] = always if site.condition is None else site.condition
        slots = entry["arguments"]
        absent = [Argument(size=0)] * (len(slots) - len(site.arguments))
        for number, argument in enumerate((*site.arguments, *absent)):
            base, index = (
                self._registers[name][1] if name else no_register
                for name in (argument.base, argument.index)
            )
            scale = argument.scale if argument.in_memory else 0
            slots[number] = argument.offset, base, index, scale, argument.size
