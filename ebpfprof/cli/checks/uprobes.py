"""The ways in which this kernel can probe a program's functions."""

import os

from ebpfprof.errors import UserError
from ebpfprof.kernel.features import has_uprobe_multi, has_uprobe_sessions
from ebpfprof.kernel.host import Check


def check_uprobes() -> str:
    if not os.path.exists("/sys/bus/event_source/devices/uprobe"):
        raise UserError(
            "This kernel cannot probe functions. CPU profiles do not need that.",
            "Boot a kernel built with CONFIG_UPROBE_EVENTS=y.",
        )
    newer = {"multi links": has_uprobe_multi(), "sessions": has_uprobe_sessions()}
    return ", ".join(f"{'with' if found else 'without'} {name}" for name, found in newer.items())


CHECKS = [Check("uprobes", check_uprobes, needs_root=True, optional=True)]
