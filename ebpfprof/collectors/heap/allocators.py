"""Which allocators a process has, and where their probes go."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

from ebpfprof.binary.sites.model import FIRST_ARGUMENT, RESULT, Argument, Site
from ebpfprof.probes.probe import Probe, Stay
from ebpfprof.process.binaries import Binary
from ebpfprof.worker.jobs.sites import FindSites, Function, Sites


class Allocator(IntEnum):
    """Equal to `enum allocator` in bpf/heap_blocks.h."""

    GLIBC = 0
    MUSL = 1
    JEMALLOC = 2
    TCMALLOC = 3
    MIMALLOC = 4
    CUSTOM = 5
    MMAP = 6


class Signature(IntEnum):
    """Equal to `enum signature` in bpf/heap_call.h."""

    MALLOC = 0
    CALLOC = 1
    MEMALIGN = 2
    POSIX_MEMALIGN = 3
    REALLOC = 4
    REALLOCARRAY = 5
    STRDUP = 6
    STRNDUP = 7
    FREE = 8
    MMAP = 9
    MREMAP = 10
    MUNMAP = 11


_ARGUMENTS = (1, 2, 2, 3, 2, 3, 1, 2, 1, 4, 3, 1)
_PLAIN, _STEPPED, _ELUSIVE = 1 << 12, 1 << 13, 1 << 14  # As in bpf/heap_call.h.
_FREEING = (Signature.FREE, Signature.MUNMAP)

_STANDARD = {
    "malloc": Signature.MALLOC,
    "valloc": Signature.MALLOC,
    "pvalloc": Signature.MALLOC,
    "calloc": Signature.CALLOC,
    "memalign": Signature.MEMALIGN,
    "aligned_alloc": Signature.MEMALIGN,
    "posix_memalign": Signature.POSIX_MEMALIGN,
    "realloc": Signature.REALLOC,
    "reallocarray": Signature.REALLOCARRAY,
    "free": Signature.FREE,
    "free_sized": Signature.FREE,
    "free_aligned_sized": Signature.FREE,
}
_JEMALLOC = _STANDARD | {
    "mallocx": Signature.MALLOC,
    "rallocx": Signature.REALLOC,
    "dallocx": Signature.FREE,
    "sdallocx": Signature.FREE,
}
_MIMALLOC = {
    "mi_malloc": Signature.MALLOC,
    "mi_zalloc": Signature.MALLOC,
    "mi_malloc_aligned": Signature.MALLOC,
    "mi_zalloc_aligned": Signature.MALLOC,
    "mi_calloc": Signature.CALLOC,
    "mi_realloc": Signature.REALLOC,
    "mi_realloc_aligned": Signature.REALLOC,
    "mi_free": Signature.FREE,
}
_ALIGNED, _NOTHROW = "St11align_val_t", "RKSt9nothrow_t"
_VARIANTS = ("", _NOTHROW, _ALIGNED, _ALIGNED + _NOTHROW)
# With the C libraries' allocators these call malloc and free, which is where they are seen.
_REPLACED = {
    "strdup": Signature.STRDUP,
    "strndup": Signature.STRNDUP,
    **{f"_Zn{shape}m{rest}": Signature.MALLOC for shape in "wa" for rest in _VARIANTS},
    **{
        f"_Zd{shape}Pv{rest}": Signature.FREE
        for shape in "la"
        for rest in (*_VARIANTS, "m", "m" + _ALIGNED)
    },
}
_MAPPING = {"mmap": Signature.MMAP, "mremap": Signature.MREMAP, "munmap": Signature.MUNMAP}
_COMMON = ("malloc", "calloc", "realloc", "free", "_Znwm", "_ZdlPv", "_ZdlPvm")
"""How the names end that most calls go to."""
_PREFIXES = ("", "je_", "_rjem_")
_FUNCTIONS = {
    Allocator.GLIBC: _STANDARD,
    Allocator.MUSL: _STANDARD,
    Allocator.JEMALLOC: _REPLACED
    | {prefix + name: kind for prefix in _PREFIXES for name, kind in _JEMALLOC.items()},
    Allocator.TCMALLOC: _STANDARD | _REPLACED,
    Allocator.MIMALLOC: _STANDARD | _REPLACED | _MIMALLOC,
    Allocator.CUSTOM: _STANDARD,
}
# In this order, since the others also define glibc's internal names.
_TELLTALES = {
    **{f"{prefix}mallctl": Allocator.JEMALLOC for prefix in _PREFIXES},
    "tc_malloc": Allocator.TCMALLOC,
    "mi_malloc": Allocator.MIMALLOC,
    "__dls2b": Allocator.MUSL,
    "__libc_malloc_impl": Allocator.MUSL,
    "gnu_get_libc_version": Allocator.GLIBC,
    "_int_malloc": Allocator.GLIBC,
}


class Choice(NamedTuple):
    allocator: Allocator | None
    """The one that serves malloc, as far as can be told."""
    libraries: list[Binary]
    probes: list[Probe]
    problem: str | None


def wanted() -> FindSites:
    every = {name: kind for table in _FUNCTIONS.values() for name, kind in table.items()}
    every |= _MAPPING
    return FindSites(
        functions={name: _ARGUMENTS[kind] for name, kind in every.items()},
        results=[name for name, kind in every.items() if kind not in _FREEING],
        stored_results=[name for name, kind in every.items() if kind is Signature.POSIX_MEMALIGN],
        symbols=list(_TELLTALES),
    )


def choose(found: Mapping[Binary, Sites]) -> Choice:
    """Every known allocator is probed, since a process can use two. A library that only passes
    calls on to one is not: a free that it drops must not be counted."""
    allocators, libraries, probes = [], [], list[Probe]()
    for index, (binary, sites) in enumerate(found.items()):
        allocator = _identify(sites, executable=index == 0)
        if allocator is None:
            continue
        allocators.append(allocator)
        if index:
            libraries.append(binary)
        for function in sites.functions:
            if (known := _signature(function, allocator)) is not None:
                probes += _probes(binary, function, *known)
    problem = None
    if not allocators and found:
        sites = next(iter(found.values()))
        if not (sites.dynamic or sites.has_symtab or sites.go):
            problem = (
                "It is statically linked and stripped, so its allocator cannot be found. Install "
                "its debug symbols, or use the page_faults profile to see who grows its memory."
            )
    # Functions share exits, and the last probe at a place is the one that counts.
    once = sorted(dict.fromkeys(probes), key=lambda probe: not probe.rare)
    replacements = [allocator for allocator in allocators if allocator > Allocator.MUSL]
    return Choice(next(iter(replacements + allocators), None), libraries, once, problem)


def _identify(sites: Sites, *, executable: bool) -> Allocator | None:
    known = next((kind for name, kind in _TELLTALES.items() if name in sites.symbols), None)
    if known is None and executable and sites.function("malloc") and sites.function("free"):
        return Allocator.CUSTOM
    return known


def _signature(function: Function, allocator: Allocator) -> tuple[Signature, Allocator] | None:
    if function.clone:
        return None
    for name in function.names:
        if name in _FUNCTIONS[allocator]:
            return _FUNCTIONS[allocator][name], allocator
        if name in _MAPPING:
            return _MAPPING[name], Allocator.MMAP
    return None


def _probes(
    binary: Binary, function: Function, signature: Signature, allocator: Allocator
) -> Iterator[Probe]:
    """Never a return probe. It kills a thread whose signal handler allocates on another stack, and
    hides the caller from sanitizers and from backtrace()."""
    returns = [way_out.site for way_out in function.exits or () if not way_out.tail_call]
    # The address tells one free from another that it goes on to.
    tag = signature | allocator << 8 | function.address << 16
    tag |= _flags(function.entry, FIRST_ARGUMENT)
    if not returns or returns != [way_out.site for way_out in function.exits or ()]:
        tag |= _ELUSIVE
    # Any call after the window may be the one that collects its survivors.
    rare = not any(name.endswith(_COMMON) for name in function.names)
    yield Probe("enter_allocator", binary, function.entry, tag, stay=Stay.LINGER, rare=rare)
    for site in returns:
        tag = _flags(site, RESULT) | allocator << 8
        yield Probe("leave_allocator", binary, site, tag, rare=rare)


def _flags(site: Site, usual: Argument) -> int:
    return _PLAIN * (site.arguments[:1] == (usual,)) | _STEPPED * (not site.emulated)
