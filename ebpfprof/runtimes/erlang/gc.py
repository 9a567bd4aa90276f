"""The BEAM's collector. bpf/runtimes/erlang.h reads each Erlang process's stack and heap.

A collection is also an allocation sample, because every allocated word is equally likely to be the
one that fills the process's heap.
"""

import functools
import re
import weakref

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.runtimes.driver import Build, Instance
from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan
from ebpfprof.common.arrays import U64, Rows
from ebpfprof.runtimes.erlang import COLLECTOR, LOOKUP
from ebpfprof.runtimes.erlang.facts import ErlangUsage
from ebpfprof.runtimes.erlang.usage import Usages
from ebpfprof.worker.jobs.sites import FindSites

_RELEASES = ("25", "27")
# For each release: offsets in `struct process`, from erts/emulator/beam/erl_process.h.
# A build is accepted only if its collector's code uses every one of them.
_CHECKED = {
    "htop": (0x50, 0x50),
    "stop": (0x58, 0x58),
    "flags": (0x120, 0x7C),
    "heap": (0x80, 0xC0),
    "hend": (0x88, 0xC8),
    "abandoned_heap": (0x90, 0xD0),
    "heap_sz": (0x98, 0xD8),
    "gen_gcs": (0x210, 0x1E4),
    "high_water": (0x1F0, 0x1E8),
    "old_hend": (0x1F8, 0x1F0),
    "old_heap": (0x208, 0x200),
    "binaries": (0x220, 0x210),
    "mbuf_sz": (0x248, 0x238),
    "state": (0x280, 0x270),
    "scheduler": (0x2F8, 0x2E8),
}
# These lead to names, which are checked as they are read. The last three are in other structures.
_UNCHECKED = {
    "registration": (0x30, 0x20),
    "instruction": (0x100, 0xF8),
    "initial_call": (0x1C0, 0x1B8),
    "functions": (0x60, 0x88),
    "process_limit": (0, 0xD0),
    "pid_number_bits": (15, 28),
}
_SYMBOLS = {"atom_table": "erts_atom_table", "code_index": "the_active_code_index"}
_COMPILER = "beamasm_init"
_DROPPING = ("erts_do_exit_process", "erts_garbage_collect_hibernate")
_PLAIN_ATOM = re.compile(r"[a-z][\w@]*")

_slots: dict[tuple[int, ...], int] = {}
"""The key of each layout in the `beam_layouts` map."""


class BeamGc(Observer):
    remedy = f"install Erlang/OTP {' or '.join(_RELEASES)}, with its JIT compiler"

    def __init__(self, build: Build, context: Context) -> None:
        super().__init__(build, context)
        column = _RELEASES.index(build.version) if build.version in _RELEASES else 0
        self._layout = {name: row[column] for name, row in (_CHECKED | _UNCHECKED).items()}
        self._usages: weakref.WeakKeyDictionary[Instance, Usages] = weakref.WeakKeyDictionary()
        self._types = types_of("gc")
        self._constants = self._types.enum("beam_constant")
        self._bpf: BpfObject | None = None
        self._name = functools.lru_cache(1024)(self._read_name)

    def search(self) -> FindSites:
        return FindSites(
            runtime="erlang",
            functions=dict.fromkeys(_DROPPING, 1),
            symbols=[*_SYMBOLS.values(), _COMPILER, "erts_proc"],
            offsets={
                COLLECTOR: [self._layout[name] for name in _CHECKED],
                LOOKUP: [self._layout["functions"]],
            },
        )

    def plan(self, at: Locator) -> Plan:
        is_known = self.build.version in _RELEASES and at.has(_COMPILER, COLLECTOR)
        at.require(is_known, "the layout of its processes is unknown")
        derived = {name: name for name in ("module_ranges", "scheduler_counters", "dirty_counters")}
        self._layout |= {field: at.number(name) for field, name in (_SYMBOLS | derived).items()}
        if self._layout["process_limit"]:
            self._layout["process_limit"] += at.number("erts_proc")
        layout = tuple(self._layout.values())
        has_room = layout in _slots or len(_slots) < self._constants["BEAM_LAYOUTS"]
        at.require(has_room, "there are too many different builds of it")
        slot, moment = _slots.setdefault(layout, len(_slots)), self._types.enum("beam_moment")
        locations = [
            (at.entry(COLLECTOR), moment["BEAM_COLLECTION_BEGINS"]),
            (at.exits(COLLECTOR), moment["BEAM_COLLECTION_ENDS"]),
            *((at.entry(name), moment["BEAM_HEAP_IS_DROPPED"]) for name in _DROPPING),
        ]
        points = [
            where.emits(events.note(what, slot), program="on_beam") for where, what in locations
        ]
        return Plan(("minor", "major"), points, "Allocated on process heaps")

    def prepare(self, bpf: BpfObject) -> None:
        if self._bpf is None:
            self._bpf, layouts = bpf, bpf.maps["beam_layouts"]
            module = self.context.modules.invent("[beam]", self._name)
            fields = self._layout | {"frame_module": module}
            slot = _slots[tuple(self._layout.values())]
            layouts.put(slot, tuple(fields[name] for name in layouts.value.names or ()))

    def digest(self, instance: Instance, rows: Rows) -> None:
        if instance not in self._usages:
            self._usages[instance] = Usages(self._types.enum("beam_own_word"))
        usages, sink = self._usages[instance], self.context.sink
        if usages.add(rows):
            usage = ErlangUsage(
                instance.image.pid,
                sink.process_id(instance.image),
                usages.processes.listed(self._name, self._spell_pid),
                usages.functions.listed(self._name, None),
            )
            sink.emit(usage.record(usage.process))

    def _spell_pid(self, whole: int) -> str:
        serial, number = divmod(whole, 1 << self._layout["pid_number_bits"])
        return f"<0.{number}.{serial}>"

    def _read_name(self, key: int) -> str:
        if key == self._constants["BEAM_UNCOLLECTED"]:
            return "[not collected]"
        if not (key and self._bpf):
            return "[skipped]"
        name = self._bpf.maps["beam_names"].get(key)
        module, function = _atom(name["module"]), _atom(name["function"])
        if name["arity"] == self._constants["NO_ARITY"]:
            return module
        return f"{module}:{function}/{name['arity']}"


def _atom(words: U64) -> str:
    """Quoted as in the VM's perf map, so that a function has one name in all profiles."""
    text = words.tobytes().rstrip(b"\0").decode(errors="replace")
    return text if _PLAIN_ATOM.fullmatch(text) else f"'{text}'"


OBSERVER = BeamGc
