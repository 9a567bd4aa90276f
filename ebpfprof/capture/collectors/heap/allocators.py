"""Which allocators a process has, and where their probes go.

Every binary that defines `malloc` or `new` is probed, whatever its name and wherever the loader
binds those: a process can use several. A call that one makes to another counts once.
"""

from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any, NamedTuple

from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Probe, Stay
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.allocators import (
    MALLOC,
    NEW,
    NEW_ARRAY,
    SERVES_ITSELF,
    FindAllocator,
    slot_of,
)
from ebpfprof.worker.jobs.sites import FIRST_ARGUMENT, RESULT, Argument, Function, Site, Sites

_TYPES = types_of("heap")
Allocator: Any = _TYPES.enum_class("allocator", "ALLOCATOR_")
Prototype: Any = _TYPES.enum_class("signature", "SIGNATURE_")
Tag = _TYPES.enum_class("heap_tag", "TAG_")


def _table(**names: str) -> dict[str, Prototype]:
    """Maps each function to its prototype. The keywords are prototypes, with their functions."""
    return {name: Prototype[prototype] for prototype in names for name in names[prototype].split()}


_ARGUMENTS = {"MALLOC": 1, "STRDUP": 1, "FREE": 1, "MUNMAP": 2, "MMAP": 4}
_ARGUMENTS |= dict.fromkeys(("CALLOC", "MEMALIGN", "REALLOC", "STRNDUP"), 2)
_ARGUMENTS |= dict.fromkeys(("POSIX_MEMALIGN", "REALLOCARRAY", "MREMAP"), 3)
_FREEING = (Prototype.FREE, Prototype.MUNMAP)

_STANDARD = _table(
    MALLOC="malloc valloc pvalloc",
    CALLOC="calloc",
    MEMALIGN="memalign aligned_alloc",
    POSIX_MEMALIGN="posix_memalign",
    REALLOC="realloc",
    REALLOCARRAY="reallocarray",
    FREE="free free_sized free_aligned_sized",
)
_EXTENDED = _table(MALLOC="mallocx", REALLOC="rallocx", FREE="dallocx sdallocx")
_JEMALLOC = {
    prefix + name: signature
    for prefix in ("je_", "_rjem_")
    for name, signature in (_STANDARD | _EXTENDED).items()
}
_MIMALLOC = _table(
    MALLOC="mi_malloc mi_zalloc mi_malloc_aligned mi_zalloc_aligned",
    CALLOC="mi_calloc",
    REALLOC="mi_realloc mi_realloc_aligned",
    FREE="mi_free",
)
_OWN_NAMES = {Allocator.JEMALLOC: _JEMALLOC, Allocator.MIMALLOC: _MIMALLOC}
_COPYING = {"strdup": Prototype.STRDUP, "strndup": Prototype.STRNDUP}
_MAPPING = {"mmap": Prototype.MMAP, "mremap": Prototype.MREMAP, "munmap": Prototype.MUNMAP}

_ALIGNED, _NOTHROW = "St11align_val_t", "RKSt9nothrow_t"
_VARIANTS = ("", _NOTHROW, _ALIGNED, _ALIGNED + _NOTHROW)
# The compiler or the program may give Google's tcmalloc a hint, or ask it for the real size.
_HINTS = ("", "12__hot_cold_t", "N8tcmalloc10hot_cold_tE")
_NEW = [
    *(f"_Zn{shape}m{rest}{hint}" for shape in "wa" for rest in _VARIANTS for hint in _HINTS),
    *(
        f"{stem}{aligned}{hint}{nothrow}"
        for stem in ("__size_returning_new", "tcmalloc_size_returning_operator_new")
        for aligned in ("", "_aligned")
        for hint in ("", "_hot_cold")
        for nothrow in ("", "_nothrow")
    ),
]
_DELETE = [f"_Zd{shape}Pv{rest}" for shape in "la" for rest in (*_VARIANTS, "m", "m" + _ALIGNED)]
_OPERATORS = dict.fromkeys(_NEW, Prototype.MALLOC) | dict.fromkeys(_DELETE, Prototype.FREE)
# The C libraries' strdup, and their programs' new, call malloc, which is where they are seen.
_REPLACEMENT = _STANDARD | _EXTENDED | _COPYING | _OPERATORS
_ALL = _REPLACEMENT | _JEMALLOC | _MIMALLOC | _MAPPING
_COMMON = ("malloc", "calloc", "realloc", "free", "_Znwm", "_ZdlPv", "_ZdlPvm")
"""The endings of the names of the functions that get most calls."""

# These only name the malloc of a binary. In this order, since a static program has several.
_TELLTALES = {
    ("_int_malloc",): Allocator.GLIBC,
    ("mallctl", "malloc_message"): Allocator.JEMALLOC,
    ("tc_malloc",): Allocator.TCMALLOC,
    ("MallocExtension_Internal_GetStats",): Allocator.TCMALLOC,
    ("mi_malloc",): Allocator.MIMALLOC,
    ("__dls2b",): Allocator.MUSL,
    ("__libc_malloc_impl",): Allocator.MUSL,
}
_GLIBC, _GLIBC_LOADER = "gnu_get_libc_version", "_rtld_global"


def wanted() -> FindAllocator:
    telltales = [name for names in _TELLTALES for name in names]
    return FindAllocator(
        functions={name: _ARGUMENTS[kind.name] for name, kind in _ALL.items()},
        results=[name for name, kind in _ALL.items() if kind not in _FREEING],
        stored_results=[name for name, kind in _ALL.items() if kind is Prototype.POSIX_MEMALIGN],
        symbols=[*telltales, _GLIBC, _GLIBC_LOADER, MALLOC, NEW],
        imports=[MALLOC, NEW, NEW_ARRAY],
        through_resolvers=True,
        forwarders=_NEW,
    )


class EntryPoint(NamedTuple):
    function: Function
    signature: Prototype
    allocator: Allocator


class Provider:
    """What one binary has of an allocator."""

    def __init__(self, sites: Sites, *, executable: bool) -> None:
        self.sites, self._executable = sites, executable

    @property
    def matters(self) -> bool:
        symbols = self.sites.symbols
        return bool(self.entries) or any(
            n in symbols or slot_of(n) in symbols for n in (MALLOC, NEW)
        )

    @property
    def is_allocator_library(self) -> bool:
        """The mmap calls of such a library are not counted, only the blocks that it hands out."""
        has_one = self._malloc is not None or self.by_own_names or self.sites.callees
        return bool(has_one) and not self._executable

    def offers(self, name: str) -> bool:
        """Whether the program's calls can be bound to it."""
        if _GLIBC_LOADER in self.sites.symbols and self._malloc is None:
            return False
        if function := self.sites.function(name):
            return function.exported or self._executable
        return name in self.sites.symbols

    def allocator_of(self, name: str) -> Allocator | None:
        """None if that function is not probed."""
        return next((e.allocator for e in self.entries if name in e.function.names), None)

    @property
    def forwards_new(self) -> bool:
        return self.sites.function(NEW) is not None and SERVES_ITSELF not in self.sites.symbols

    @property
    def by_own_names(self) -> set[Allocator]:
        """The allocators that it has beside any that stands behind its malloc."""
        return {e.allocator for e in self.entries if e.allocator in _OWN_NAMES} - {self._malloc}

    @cached_property
    def entries(self) -> list[EntryPoint]:
        """A `free` without a `malloc` is left out: a call that it drops must not be counted."""
        if not self.sites.functions:
            return []
        tables = list(_OWN_NAMES.items())
        if self._malloc is not None:
            is_libc = self._malloc in (Allocator.GLIBC, Allocator.MUSL)
            tables += [(self._malloc, _STANDARD if is_libc else _REPLACEMENT)]
            tables += [(Allocator.MMAP, _MAPPING)]
        if SERVES_ITSELF in self.sites.symbols:
            tables.append((Allocator.CUSTOM, _OPERATORS))
        found = (_entry(function, tables) for function in self.sites.functions)
        return [entry for entry in found if entry]

    @cached_property
    def _malloc(self) -> Allocator | None:
        symbols = self.sites.symbols
        if MALLOC not in symbols:
            return None
        for names, allocator in _TELLTALES.items():
            if all(name in symbols for name in names):
                return allocator
        if self._executable:
            return Allocator.CUSTOM
        if _GLIBC_LOADER in symbols:  # Its own malloc serves it only until the C library is loaded.
            return None
        return Allocator.GLIBC if _GLIBC in symbols else Allocator.CUSTOM


def providers_of(found: Mapping[Binary, Sites]) -> dict[Binary, Provider]:
    return {
        binary: Provider(sites, executable=index == 0)
        for index, (binary, sites) in enumerate(found.items())
    }


def is_stripped_static(providers: Mapping[Binary, Provider]) -> bool:
    executable = next(iter(providers.values()), None)
    if executable is None or any(provider.entries for provider in providers.values()):
        return False
    sites = executable.sites
    return not (sites.dynamic or sites.has_symtab or sites.own_convention)


def probes_for(providers: Mapping[Binary, Provider]) -> list[Probe]:
    """Never a return probe. It kills a thread whose signal handler allocates on another stack, and
    hides the caller from sanitizers and from backtrace()."""
    callees = {n: f for each in providers.values() for f in each.sites.callees for n in f.names}
    followed = _followed_to_the_end(callees)
    probes: list[Probe] = []
    for binary, provider in providers.items():
        for function in provider.sites.callees:
            probes += _exit_probes(binary, function, Allocator.CUSTOM, rare=False)
        for function, signature, allocator in provider.entries:
            # The address tells one free from another that it goes on to.
            tag = signature | function.address << Tag.FUNCTION_SHIFT
            tag |= _tag(function.entry, FIRST_ARGUMENT, allocator)
            tag |= Tag.NO_EXITS * (not function.exits)
            tag |= Tag.ENDS_UNSEEN * _can_end_unseen(function, followed)
            rare = not any(name.endswith(_COMMON) for name in function.names)
            # Any call after the window may be the one that collects its survivors.
            entry = Probe(
                "enter_allocator", binary, function.entry, tag, stay=Stay.LINGER, rare=rare
            )
            probes += [entry, *_exit_probes(binary, function, allocator, rare=rare)]
    # Functions share exits, and the last probe at a place is the one that counts.
    return sorted(dict.fromkeys(probes), key=lambda probe: not probe.rare)


def _exit_probes(
    binary: Binary, function: Function, allocator: Allocator, *, rare: bool
) -> list[Probe]:
    sites = (way_out.site for way_out in function.exits or () if not way_out.tail_call)
    return [
        Probe("leave_allocator", binary, site, _tag(site, RESULT, allocator), rare=rare)
        for site in sites
    ]


def _entry(
    function: Function, tables: list[tuple[Allocator, dict[str, Prototype]]]
) -> EntryPoint | None:
    for allocator, table in () if function.clone else tables:
        for name in function.names:
            if name in table:
                return EntryPoint(function, table[name], allocator)
    return None


def _followed_to_the_end(callees: Mapping[str, Function]) -> set[str]:
    """The names of the functions whose calls all end at a probe."""
    followed: set[str] = set()
    while more := {
        n for n in callees.keys() - followed if not _can_end_unseen(callees[n], followed)
    }:
        followed |= more
    return followed


def _can_end_unseen(function: Function, followed: Set[str]) -> bool:
    """Whether a call can end where no probe is."""
    exits = function.exits
    return not exits or any(each.tail_call and each.symbol not in followed for each in exits)


def _tag(site: Site, usual: Argument, allocator: Allocator) -> int:
    flags = Tag.PLAIN * (site.arguments[:1] == (usual,)) | Tag.STEPPED * (not site.emulated)
    return int(flags | allocator << Tag.ALLOCATOR_SHIFT)
