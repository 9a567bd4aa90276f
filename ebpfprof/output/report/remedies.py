"""What a user can do about each way in which a recording falls short."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ebpfprof.common import text
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.symbols import NameSource
from ebpfprof.recording.model import Module, ModuleKind, UnwindStatus
from ebpfprof.recording.reader import Recording

_DBG_PACKAGES = any_runtime(lambda each: each.dbg_packages, "libc6$")
_DPKG_LISTS = Path("/var/lib/dpkg/info")

_TRUNCATIONS = {
    UnwindStatus.TOO_DEEP: (
        "at the depth limit, as in deep recursion. The innermost frames are kept."
    ),
    UnwindStatus.NO_UNWIND_INFO: (
        "in code without unwind tables. Build it with -fasynchronous-unwind-tables or with frame"
        " pointers; assembly, as in a switch between coroutines, needs CFI directives."
    ),
    UnwindStatus.UNSUPPORTED_RULE: (
        "at an unwind rule that ebpfprof cannot follow, usually in hand-written assembly. Please"
        " report it, with the name of the library."
    ),
    UnwindStatus.UNKNOWN_REGISTER: (
        "at an unwind rule that needs a register that is not tracked. Please report it, with the"
        " name of the library."
    ),
    UnwindStatus.UNREADABLE_STACK: (
        "at stack memory that could not be read, as when it is swapped out or the process is"
        " exiting. If there are many, check for swapping."
    ),
    UnwindStatus.UNKNOWN_MAPPING: (
        "at an address outside all known code, as just after exec or dlopen. A longer run makes"
        " them a smaller share."
    ),
    UnwindStatus.TABLE_NOT_READY: (
        "in code whose unwind table was still loading. Tables are cached, so the next run will"
        " have fewer."
    ),
    UnwindStatus.MAPPING_CHANGED: (
        "in code that was being mapped or unmapped at that moment. A longer run makes them a"
        " smaller share."
    ),
    UnwindStatus.BAD_FRAME_POINTER: (
        "in code with neither unwind tables nor frame pointers. Turn frame pointers on in its JIT"
        " compiler, or rebuild it with -fno-omit-frame-pointer."
    ),
    UnwindStatus.COMPAT_PROCESS: (
        "in a 32-bit process, which cannot be unwound. Use a 64-bit build."
    ),
    UnwindStatus.RUNTIME_ERROR: (
        "at interpreter state that could not be read, as while it is changing. If there are many,"
        " please report it, with the runtime's version."
    ),
    UnwindStatus.BAD_RETURN_ADDRESS: (
        "at a return address that is not one. The outermost function shown has wrong unwind"
        " tables, as hand-written assembly may, or its stack was overwritten."
    ),
}


def explain_truncation(reason: str, modules: Iterable[Module] = ()) -> str:
    """Completes "N stacks [truncated] ...", for a lower-cased `UnwindStatus` name."""
    unread = next((module for module in modules if module.problem), None)
    if unread and reason == UnwindStatus.NO_UNWIND_INFO.name.lower():
        return (
            "in code that has no unwind tables, or whose file could not be read, such as"
            f" {unread.name} ({str(unread.problem).rstrip('.')})."
        )
    known = {status.name.lower(): words for status, words in _TRUNCATIONS.items()}
    return known.get(reason, "for a reason that this release does not know. Upgrade ebpfprof.")


def explain_missing_names(recording: Recording, module: Module, share: float) -> str:
    """Why a module that has `share` of the CPU time in unnamed functions has no names for them."""
    unnamed = f"{text.percent(share)} of the CPU time has no function name"
    if module.problem:
        return f"{unnamed}: {module.name} could not be read ({module.problem.rstrip('.')})."
    source = recording.frames.source_of(module.id)
    if not recording.finished and source == NameSource.NONE:
        return f"{unnamed}: no name in {module.name} had been read by the end of this recording."
    if not recording.finished and source >= NameSource.SYMTAB:
        return f"{unnamed}: the latest names in {module.name} may not have been read yet."
    if module.kind == ModuleKind.KERNEL and source != NameSource.NONE:
        return f"{unnamed}: it is in code that /proc/kallsyms does not list, such as BPF programs."
    if module.kind == ModuleKind.KERNEL:
        return (
            f"{unnamed}: the kernel hides its symbols."
            " Set the sysctl kernel.kptr_restrict to 1 or 0, then record again."
        )
    if module.kind == ModuleKind.MANAGED:
        return f"{unnamed}: it is in code made at run time, as by a JIT compiler ({module.name})."
    if not module.path.startswith("/"):
        return f"{unnamed}: {module.name} names only the functions that it exports."
    if source >= NameSource.SYMTAB:
        return f"{unnamed}: the symbols of {module.name} leave out some of its code."
    package = _debug_package(recording, module.path)
    return (
        f"{module.name} is stripped, so {unnamed}. Install {package or 'its debug symbols'}"
        " or set DEBUGINFOD_URLS, then run the report again."
    )


def _debug_package(recording: Recording, path: str) -> str | None:
    """Debian's name for the debug symbols of a file of this host."""
    packaged = path.startswith(("/usr/", "/lib", "/bin/", "/sbin/"))
    if not packaged or recording.run.host.hostname != os.uname().nodename:
        return None
    # dpkg lists many files under /lib and /bin that the kernel knows under /usr.
    entry = f"{path.removeprefix('/usr')}\n".encode()
    stem = os.path.basename(path).lower().partition(".so")[0]
    hints = (stem, stem[:5], *path.split("/")[3:-1])
    with suppress(OSError):
        listings = [name for name in os.listdir(_DPKG_LISTS) if name.endswith(".list")]
        # A package is usually named like its file or its folder, so few lists need reading.
        listings.sort(key=lambda name: ([hint not in name for hint in hints], len(name)))
        for listing in listings:
            paths = (_DPKG_LISTS / listing).read_bytes()
            if entry in paths and (b"\n" + entry in paths or b"\n/usr" + entry in paths):
                package = listing.removesuffix(".list").partition(":")[0]
                if match := _DBG_PACKAGES.match(package):
                    return f"{match[match.lastindex or 0]}-dbg"
                return f"{package}-dbgsym"
    return None
