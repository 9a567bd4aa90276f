"""What CPU profiles rest on: the real BPF programs, and the kernel's names."""

from contextlib import closing

from ebpfprof.capture.kernel.host import Check
from ebpfprof.common.errors import UserError


def check_programs() -> str:
    from ebpfprof.capture.collectors.settings import Settings
    from ebpfprof.capture.session.record import load_bpf

    with closing(load_bpf(Settings())) as bpf:
        bpf.load("cpu")
    return "the verifier accepts the unwinder"


def check_kernel_names() -> str:
    from ebpfprof.worker.jobs.symbolize import kernel_text_address

    try:
        with open("/proc/kallsyms", "rb") as symbols:
            visible = kernel_text_address(symbols.fileno()) is not None
    except OSError:
        visible = False
    if not visible:
        raise UserError(
            "/proc/kallsyms hides the kernel's addresses, so kernel frames will have no names.",
            "Run `sudo sysctl kernel.kptr_restrict=1`; in a container, add --privileged.",
        )
    return "/proc/kallsyms"


CHECKS = [
    Check("BPF programs", check_programs, needs_root=True),
    Check("kernel names", check_kernel_names, needs_root=True, optional=True),
]
