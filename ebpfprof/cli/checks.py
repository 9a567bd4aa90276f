"""What `ebpfprof doctor` tries besides the host's requirements."""

import os
from contextlib import closing

from ebpfprof.capture.kernel.btf import OBJECTS
from ebpfprof.capture.kernel.host import Check
from ebpfprof.capture.kernel.symbols import text_address
from ebpfprof.capture.kernel.uprobes import has_uprobe_multi
from ebpfprof.capture.session.record import load_bpf
from ebpfprof.capture.settings import Settings
from ebpfprof.common.errors import UserError
from ebpfprof.common.runtimes import all_runtimes

# `check_unwinder` loads the first four, and only tests use the last.
_CHECKED_ELSEWHERE = {"core", "cpu", "sampler", "replay", "tally"}


def check_unwinder() -> str:
    with closing(load_bpf(Settings())) as bpf:
        bpf.load("cpu")
        bpf.load("replay")
    return "the verifier accepts the unwinder"


def check_other_programs() -> str:
    objects = {path.name.partition(".")[0] for path in OBJECTS.glob("*.bpf.o")}
    names = sorted(objects - _CHECKED_ELSEWHERE)
    with closing(load_bpf(Settings())) as bpf:
        for name in names:
            bpf.load(name)
    return f"the verifier accepts {', '.join(names)}"


def list_jit_flags() -> str:
    needs = [f"{each.title} with {each.needs}" for each in all_runtimes().values() if each.needs]
    return "\n".join(["`run` sets these. To attach, start", *needs])


def check_kernel_names() -> str:
    if text_address() is None:
        raise UserError(
            "/proc/kallsyms hides the kernel's addresses, so kernel frames will have no names.",
            "Run `sudo sysctl kernel.kptr_restrict=1`; in a container, add --privileged.",
        )
    return "/proc/kallsyms"


def check_uprobes() -> str:
    if not os.path.exists("/sys/bus/event_source/devices/uprobe"):
        raise UserError(
            "This kernel cannot probe functions. CPU profiles do not need that.",
            "Boot a kernel built with CONFIG_UPROBE_EVENTS=y.",
        )
    return f"{'with' if has_uprobe_multi() else 'without'} multi links"


CHECKS = [
    Check("BPF programs", check_unwinder, needs_root=True),
    Check("JIT flags", list_jit_flags, optional=True),
    Check("kernel names", check_kernel_names, needs_root=True, optional=True),
    Check("uprobes", check_uprobes, needs_root=True, optional=True),
    Check("other programs", check_other_programs, needs_root=True, optional=True),
]
