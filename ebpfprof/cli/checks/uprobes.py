"""The ways in which this kernel can probe a program's functions, and the programs that do."""

import os
from contextlib import closing

from ebpfprof.capture.kernel.features import has_uprobe_multi
from ebpfprof.capture.kernel.host import Check
from ebpfprof.common.errors import UserError

# A required check loads the first two, and only tests use the third.
_ELSEWHERE = {"core", "cpu", "tally"}


def check_uprobes() -> str:
    if not os.path.exists("/sys/bus/event_source/devices/uprobe"):
        raise UserError(
            "This kernel cannot probe functions. CPU profiles do not need that.",
            "Boot a kernel built with CONFIG_UPROBE_EVENTS=y.",
        )
    return f"{'with' if has_uprobe_multi() else 'without'} multi links"


def check_other_programs() -> str:
    from ebpfprof.capture.collectors.settings import Settings
    from ebpfprof.capture.kernel.btf import OBJECTS
    from ebpfprof.capture.session.record import load_bpf

    names = sorted({path.name.partition(".")[0] for path in OBJECTS.glob("*.bpf.o")} - _ELSEWHERE)
    with closing(load_bpf(Settings())) as bpf:
        for name in names:
            bpf.load(name)
    return f"the verifier accepts {', '.join(names)}"


CHECKS = [
    Check("uprobes", check_uprobes, needs_root=True, optional=True),
    Check("other programs", check_other_programs, needs_root=True, optional=True),
]
