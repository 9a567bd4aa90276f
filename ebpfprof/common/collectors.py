"""Declares each collector. The CLI, config file, budget, API and dashboard are built from this."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ebpfprof.common.collector_spec import CollectorSpec, Flag, Profile, is_on

if TYPE_CHECKING:
    from ebpfprof.common.allocators.declaration import Declaration

KEPT_CHANGES = 50
"""A recording keeps this many of the latest changes of each switch of each process."""

OFF_CPU = Flag("off_cpu", False, "Where threads sleep, block and wait for a CPU.", switch="Off CPU")
LOCKS = Flag("locks", False, "Who waits for locks, and who holds them.", switch="Locks")
HEAP = Flag(
    "heap",
    "sampled",
    "Native heap probes. `exact` implies --max-overhead off.",
    choices=("off", "sampled", "exact"),
    switch="Heap probes",
)
POOLS: "Flag[tuple[Declaration, ...]]" = Flag(
    "pools",
    (),
    "Count the objects of a pool allocator that this TOML file declares.",
    metavar="FILE",
    reader="ebpfprof.common.allocators.declaration:read_declaration",
)
CALLS: Flag[tuple[str, ...]] = Flag(
    "calls",
    (),
    "Count and time every call of the functions that match, whatever that costs.",
    metavar="PATTERN",
)
GC = Flag("gc", True, "No GC probes.", switch="GC probes", needs="a garbage-collected runtime")
SNAPSHOTS = Flag(
    "snapshots", True, "No snapshots of the heaps.", needs="a process whose memory grows"
)

_CONTENDED = "which locks are fought over, and who holds them"
_ALLOCATED = "who calls malloc and new"
_LIVE = "who allocated the memory that is still in use"
_HELD = "which variables hold the memory, and its types"
_MANAGED = "who allocates in a garbage-collected heap"
_LOCK_WAIT = Profile("lock_wait", "nanoseconds", "Waiting for locks", _CONTENDED)

# In the order of the dashboard's menu of profiles.
COLLECTORS = [
    CollectorSpec(
        "cpu",
        "cpu:CpuCollector",
        profiles=(Profile("cpu", "nanoseconds", "CPU"),),
        priority=10,
    ),
    CollectorSpec(
        "off_cpu",
        "off_cpu.collector:OffCpuCollector",
        OFF_CPU,
        also_runs_with=LOCKS,
        switchable=True,
        profiles=(
            Profile("offcpu", "nanoseconds", "Off CPU", "where threads sleep and block"),
            Profile("runqueue", "nanoseconds", "Run queue", "where threads wait for a free CPU"),
            _LOCK_WAIT,
        ),
        auxiliary=(
            Profile("wakeups", "count", "Wake-ups"),
            Profile("preemptions", "count", "Preemptions"),
        ),
        priority=50,
        greedy=True,
    ),
    CollectorSpec(
        "locks",
        "locks.collector:LockCollector",
        LOCKS,
        switchable=True,
        profiles=(_LOCK_WAIT, Profile("lock_held", "nanoseconds", "Holding locks", _CONTENDED)),
        auxiliary=(
            Profile("alloc_watched", "count", "Allocations while locks were probed"),
            Profile("alloc_locked", "count", "Allocations under a lock"),
        ),
        priority=40,
        greedy=True,
    ),
    CollectorSpec(
        "heap",
        "heap.collector:HeapCollector",
        HEAP,
        switchable=True,
        profiles=(
            Profile("alloc_space", "bytes", "Allocated bytes", _ALLOCATED),
            Profile("alloc_objects", "count", "Allocated blocks", _ALLOCATED),
            Profile("inuse_space", "bytes", "Live bytes", _LIVE, level=True),
            Profile("inuse_objects", "count", "Live blocks", _LIVE, level=True),
        ),
        auxiliary=(
            Profile("left_space", "bytes", "Bytes still live when probing ended"),
            Profile("left_objects", "count", "Blocks still live when probing ended"),
        ),
        priority=80,
        earns_when_idle=True,
    ),
    CollectorSpec(
        "page_faults",
        "faults:FaultCollector",
        HEAP,
        profiles=(
            Profile("page_faults", "count", "Page faults", "who makes resident memory grow"),
        ),
        priority=70,
        cap=1 / 4,
    ),
    CollectorSpec("pools", "pools:PoolCollector", POOLS, also_runs_with=HEAP),
    CollectorSpec("calls", "calls:CallCollector", CALLS),
    CollectorSpec(
        "gc",
        "gc.collector:GcCollector",
        GC,
        switchable=True,
        profiles=(
            Profile(
                "gc_pause", "nanoseconds", "GC pauses", "which code sets off the garbage collector"
            ),
        ),
        priority=20,
    ),
    CollectorSpec(
        "managed",
        "gc.collector:ManagedCollector",
        GC,
        switchable=True,
        profiles=(
            Profile("managed_space", "bytes", "Managed bytes", _MANAGED),
            Profile("managed_objects", "count", "Managed objects", _MANAGED),
        ),
        auxiliary=(
            Profile("managed_died", "bytes", "Bytes that died in their first collection"),
            Profile("managed_survived", "bytes", "Bytes that survived their first collection"),
        ),
        priority=30,
        greedy=True,
    ),
    CollectorSpec(
        "snapshots",
        "snapshots.collector:SnapshotCollector",
        SNAPSHOTS,
        profiles=(Profile("held_space", "bytes", "Held bytes", _HELD, level=True),),
        auxiliary=(Profile("held_left", "bytes", "Bytes still held when a run ended"),),
        adds_profiles=True,
    ),
    CollectorSpec(
        "lines",
        "lines.collector:LineCollector",
        SNAPSHOTS,
        priority=25,
        greedy=True,
        earns_when_idle=True,
    ),
    CollectorSpec("expected_code", "expected_code:ExpectedCodeCollector"),
    CollectorSpec("runtimes", "runtimes:RuntimeCollector"),
]


def flags() -> list[Flag[object]]:
    """In the order of `--help`, which lists the opt-in booleans last."""
    distinct = dict.fromkeys(spec.flag for spec in COLLECTORS if spec.flag)
    return sorted(distinct, key=lambda flag: flag.default is False)


def switches() -> dict[str, str]:
    """The title of each flag that `ebpfprof system` can set for each process, by its name."""
    return {flag.name: flag.switch for flag in flags() if flag.switch}


def default_switches(settings: Mapping[str, object]) -> dict[str, bool]:
    """The state of each switch in a run with these settings, where no rule applies."""
    return {name: is_on(settings.get(name)) for name in switches()}


def _recorders(profile: str) -> list[CollectorSpec]:
    return [spec for spec in COLLECTORS if any(each.name == profile for each in spec.profiles)]


def flags_of(profile: str) -> list[Flag[object]]:
    """Any one of these flags turns a profile on."""
    return [spec.flag for spec in _recorders(profile) if spec.flag]


def switches_of(profile: str) -> list[str]:
    """Any one of these switches turns a profile on for a process."""
    return [spec.flag.name for spec in _recorders(profile) if spec.flag and spec.switchable]


def option_for(profile: str) -> str | None:
    """The option to suggest to a user who lacks a profile. None if it is on without one."""
    options = (option for flag in flags_of(profile)[::-1] for option in flag.enabling_options)
    return next(options, None)
