"""What profiling needs from the host. Each check says what it found, or raises UserError."""

import ctypes
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from ebpfprof.arch import ABI, HOST_IS_SUPPORTED, PAGE_SIZE
from ebpfprof.capture.kernel import perf
from ebpfprof.capture.kernel.release import (
    hardens_usercopy,
    has_nofault_fix,
    read_setting,
    upstream_version,
)
from ebpfprof.common.errors import UserError
from ebpfprof.common.files import check_openat2

BTF = "/sys/kernel/btf/vmlinux"
_INITIAL_USER_NAMESPACE = 0xEFFFFFFD  # PROC_USER_INIT_INO in linux/proc_ns.h
_BPF_MAP_TYPE_RINGBUF = 27
_LOCKED_BYTES_PER_CPU = 98 * PAGE_SIZE  # a ring of kernel.sideband and half of one, with headers
_FORBIDDEN_REMEDY = (
    "In a container, add --privileged; otherwise allow it in the seccomp, SELinux or AppArmor "
    "policy, or boot a kernel built with {}."
)


class Check(NamedTuple):
    name: str
    attempt: Callable[[], str]
    needs_root: bool = False
    optional: bool = False


class Capability(IntEnum):
    CAP_SETGID = 6
    CAP_SETUID = 7
    CAP_IPC_LOCK = 14
    CAP_SYS_PTRACE = 19
    CAP_SYS_ADMIN = 21

    @property
    def held(self) -> bool:
        mask = re.search(r"^CapEff:\s*(\w+)", read_setting("/proc/self/status"), re.MULTILINE)
        return bool(mask and int(mask[1], 16) >> self & 1)


def check_processor() -> str:
    if not HOST_IS_SUPPORTED or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise UserError(
            f"Profiling needs a 64-bit Python on {ABI.title}, and this is {os.uname().machine}.",
            f"Record on an {ABI.title} host; recordings can be read anywhere.",
        )
    return ABI.title


def check_kernel() -> str:
    uname = os.uname()
    signature = read_setting("/proc/version_signature")
    version = upstream_version(uname.release, uname.version, signature)
    name = "Linux {}.{}.{}".format(*version)
    if version < (6, 1, 0):
        raise UserError(f"{name} is too old.", "Boot Linux 6.1.36 or newer, as in Debian 12.")
    if not has_nofault_fix(version) and hardens_usercopy(
        read_setting("/proc/cmdline"), read_setting(f"/boot/config-{uname.release}")
    ):
        raise UserError(
            f"{name} can hang when BPF reads user memory in an interrupt, as sampling does.",
            "Update it to 6.1.36, 6.3.10 or newer (commit d319f344561d), "
            "or boot with hardened_usercopy=off.",
        )
    return name


def check_privileges() -> str:
    if os.geteuid() != 0:
        raise UserError("Profiling needs root.", "Run the same command with sudo.")
    if not read_setting("/proc/self/status"):
        raise UserError("/proc is not mounted.", "Run `mount -t proc proc /proc`.")
    namespace = "/proc/self/ns/user"
    if os.path.exists(namespace) and os.stat(namespace).st_ino != _INITIAL_USER_NAMESPACE:
        raise UserError(
            "This is root only inside a user namespace, which cannot load tracing programs.",
            "Run ebpfprof on the host, or in a privileged container that is not rootless.",
        )
    missing = [c.name for c in Capability if not c.held and c is not Capability.CAP_IPC_LOCK]
    if missing:
        raise UserError(
            f"This root lacks {', '.join(missing)}.",
            "In a container, add --privileged; in a systemd unit, widen CapabilityBoundingSet.",
        )
    return "root"


def check_btf() -> str:
    if not os.path.exists(BTF):
        raise UserError(
            f"The kernel's type information (BTF) is missing: there is no {BTF}.",
            "Boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as Debian's and Ubuntu's are; "
            "in a container, mount /sys.",
        )
    return BTF


def check_libbpf() -> str:
    remedy = "Install libbpf 1.1 or newer: `sudo apt install libbpf1` or `sudo dnf install libbpf`."
    try:
        library = ctypes.CDLL("libbpf.so.1")
    except OSError as error:
        raise UserError(f"libbpf cannot be loaded ({error}).", remedy) from None
    version = library.libbpf_major_version(), library.libbpf_minor_version()
    name = "libbpf {}.{}".format(*version)
    if version < (1, 1):
        raise UserError(f"{name} is too old.", remedy)
    return name


def check_lockdown() -> str:
    chosen = re.search(r"\[(\w+)\]", read_setting("/sys/kernel/security/lockdown"))
    mode = chosen[1] if chosen else "none"
    if mode == "confidentiality":
        raise UserError(
            "Kernel lockdown is in confidentiality mode, which forbids BPF to read kernel memory.",
            "Boot with lockdown=integrity; Secure Boot can stay on.",
        )
    return mode


def check_memlock() -> str:
    """BPF maps are charged to the cgroup. Only perf's rings count as locked memory."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if Capability.CAP_IPC_LOCK.held or limit == resource.RLIM_INFINITY:
        return "no limit"
    allowance = int(read_setting("/proc/sys/kernel/perf_event_mlock_kb") or 0) * 1024
    needed = (_LOCKED_BYTES_PER_CPU - allowance) * (os.cpu_count() or 1)
    if limit < needed:
        raise UserError(
            f"The limit on locked memory is {limit // 1024} KB, and {needed // 1024} KB is needed.",
            "Raise it with `ulimit -l unlimited`, or grant CAP_IPC_LOCK.",
        )
    return f"{limit // 1024} KB"


def check_bpf_call() -> str:
    check_libbpf()
    if ctypes.CDLL("libbpf.so.1").libbpf_probe_bpf_map_type(_BPF_MAP_TYPE_RINGBUF, None) != 1:
        raise UserError(
            "The kernel refuses the bpf system call.",
            _FORBIDDEN_REMEDY.format("CONFIG_BPF_SYSCALL"),
        )
    return "allowed"


def check_perf_events() -> str:
    check_processor()  # Elsewhere the same number is another system call.
    try:
        os.close(perf.open_event(perf.SOFTWARE, perf.CPU_CLOCK, tid=0, cpu=perf.EVERY_CPU))
    except OSError as error:
        raise UserError(
            f"The kernel refuses perf_event_open ({error.strerror}).",
            _FORBIDDEN_REMEDY.format("CONFIG_PERF_EVENTS"),
        ) from None
    return "allowed"


def check_own_interpreter() -> str:
    """A Python that was built against an old C library lacks these system calls."""
    for module, name in ((os, "pidfd_open"), (os, "memfd_create"), (signal, "pidfd_send_signal")):
        if not hasattr(module, name):
            raise UserError(
                f"The Python in {sys.base_prefix} was built without {module.__name__}.{name}, "
                "which recording needs.",
                "Install ebpfprof with the distribution's Python, not with conda's.",
            )
    return sys.version.split()[0]


REQUIREMENTS = (
    Check("processor", check_processor),
    Check("kernel", check_kernel),
    Check("privileges", check_privileges, needs_root=True),
    Check("BTF", check_btf),
    Check("libbpf", check_libbpf),
    Check("lockdown", check_lockdown),
    Check("locked memory", check_memlock, needs_root=True),
    Check("bpf call", check_bpf_call, needs_root=True),
    Check("perf events", check_perf_events, needs_root=True),
    Check("openat2", check_openat2),
    Check("Python", check_own_interpreter),
)


def require_fit_host() -> None:
    """Raise UserError for the first requirement that this host fails."""
    for check in REQUIREMENTS:
        check.attempt()
