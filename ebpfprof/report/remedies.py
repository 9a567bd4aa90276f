"""What a user can do about each way in which a recording falls short."""

from ebpfprof.recording.model import Ending

_TRUNCATIONS = {
    Ending.TOO_DEEP: "deeper than the unwinder follows. The innermost frames are kept.",
    Ending.NO_UNWIND_INFO: "in code without unwind tables. Build it with"
    " -fasynchronous-unwind-tables or with frame pointers.",
    Ending.UNSUPPORTED_RULE: "at an unwind rule that ebpfprof cannot follow, usually in"
    " hand-written assembly. Please report it, with the name of the library.",
    Ending.UNKNOWN_REGISTER: "at an unwind rule that needs a register that is not tracked."
    " Please report it, with the name of the library.",
    Ending.UNREADABLE_STACK: "at stack memory that could not be read, as when it is swapped out"
    " or the process is exiting. If there are many, check for swapping.",
    Ending.UNKNOWN_MAPPING: "at an address outside all known code, as just after exec or dlopen."
    " A longer run makes them a smaller share.",
    Ending.TABLE_NOT_READY: "in code whose unwind table was still loading. Tables are cached, so"
    " the next run will have fewer.",
    Ending.MAPPING_CHANGED: "in code that was being mapped or unmapped at that moment."
    " A longer run makes them a smaller share.",
    Ending.BAD_FRAME_POINTER: "in code with neither unwind tables nor frame pointers. Turn frame"
    " pointers on in its JIT compiler, or rebuild it with -fno-omit-frame-pointer.",
    Ending.COMPAT_PROCESS: "in a 32-bit process, which cannot be unwound. Use a 64-bit build.",
    Ending.RUNTIME_ERROR: "at interpreter state that could not be read, as while it is changing."
    " If there are many, please report it, with the runtime's version.",
}

_FLAGS = {
    "offcpu": "with --off-cpu",
    "runqueue": "with --off-cpu",
    "lock_wait": "with --locks",
    "lock_held": "with --locks",
    "alloc_space": "with --heap sampled or --heap exact",
    "alloc_objects": "with --heap sampled or --heap exact",
    "inuse_space": "with --heap sampled or --heap exact",
    "inuse_objects": "with --heap sampled or --heap exact",
    "page_faults": "with --heap sampled or --heap exact",
    "gc_pause": "from a garbage-collected runtime, without --no-gc",
    "managed_space": "from a garbage-collected runtime, without --no-gc",
    "managed_objects": "from a garbage-collected runtime, without --no-gc",
}


def explain_truncation(reason: str) -> str:
    """Completes "N stacks end ...", for a lower-cased `Ending` name."""
    known = {ending.name.lower(): words for ending, words in _TRUNCATIONS.items()}
    return known.get(reason, "for a reason that this release does not know. Upgrade ebpfprof.")


def how_to_record(profile: str) -> str:
    return f"{profile} is recorded {_FLAGS[profile]}." if profile in _FLAGS else ""
