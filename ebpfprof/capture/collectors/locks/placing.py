"""The probes on the C library's lock functions."""

from collections.abc import Iterator, Mapping

from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Probe, Stay
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.sites import FindSites, Function, Sites

Step = types_of("locks").enum_class("lock_step", "STEP_")
_STEPS = {
    **{
        f"pthread_{lock}_{manner}{mode}lock": Step.LOCK
        for lock, mode in (("mutex", ""), ("rwlock", "rd"), ("rwlock", "wr"))
        for manner in ("", "try", "timed", "clock")
    },
    **{f"pthread_{lock}_unlock": Step.UNLOCK for lock in ("mutex", "rwlock")},
    **{f"pthread_cond_{manner}wait": Step.WAIT for manner in ("", "timed", "clock")},
}
# Before glibc 2.34, libc has only stubs that lead to libpthread.
_LIBRARIES = ("libpthread", "libc.", "libc-", "ld-musl", "")

WANTED = FindSites(
    functions={name: 2 if step is Step.WAIT else 1 for name, step in _STEPS.items()},
    exits=True,
    early_exits=True,
    through_tail_calls=True,
    results=[name for name, step in _STEPS.items() if step is Step.LOCK],
)


def lock_probes(found: Mapping[Binary, Sites]) -> list[Probe]:
    """Only one binary is probed. Any other that has these functions forwards the calls to it."""
    for prefix in _LIBRARIES:
        for binary, sites in found.items():
            if binary.name.startswith(prefix) and sites.function("pthread_mutex_unlock"):
                probes = (p for f in sites.functions for p in _probes(binary, f))
                return list({(p.program, p.site.offset): p for p in probes}.values())
    return []


def _probes(binary: Binary, function: Function) -> Iterator[Probe]:
    """A function whose end cannot be seen is never taken to have acquired its lock."""
    step = next((_STEPS[name] for name in function.names if name in _STEPS), None)
    if step is None or function.clone:
        return
    stay = Stay.WINDOW if step is Step.LOCK else Stay.LINGER
    entry = function.entry if step is Step.UNLOCK else function.entry_apart
    yield Probe("enter_lock_call", binary, entry, step, stay=stay)
    for end in function.exits or ():
        if step is not Step.UNLOCK and not end.tail_call:
            tag, stay = (
                (Step.LOCKED, Stay.LINGER) if step is Step.LOCK else (Step.WOKEN, Stay.WINDOW)
            )
            yield Probe("leave_lock_call", binary, end.site, tag, stay=stay)
