"""What /proc says of a process. Any process may be gone at any moment."""

import os
import time
from typing import NamedTuple

from ebpfprof.arch import ABI, PAGE_SIZE
from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.capture.kernel.sideband import Mapped
from ebpfprof.common.errors import UserError
from ebpfprof.common.files import read_head
from ebpfprof.common.remote.mounts import leads_to_remote
from ebpfprof.common.units import SECOND

_KERNEL_THREAD = 0x00200000  # PF_KTHREAD in include/linux/sched.h
_FORKED_WITHOUT_EXEC = 0x00000040  # PF_FORKNOEXEC
_TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")
_ELF32 = b"\x7fELF\x01"


def read(pid: int, name: str) -> str:
    """The file's text, or nothing."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


class Stat(NamedTuple):
    """From /proc/PID/stat. The defaults stand for a process that is gone."""

    state: str = "X"
    parent: int = 0
    flags: int = 0
    family_cpu_ns: int = 0
    """With that of the children that it has waited for, in whole ticks."""
    start_ticks: int = 0
    """With its PID this tells a process from every other."""
    code: range = range(0)
    """Where the kernel put the code of the process's executable."""

    @property
    def has_execed(self) -> bool:
        """Since its fork. The kernel knows that before it reports it."""
        return not self.flags & _FORKED_WITHOUT_EXEC


def stat(pid: int) -> Stat:
    # The name before the state may hold any character.
    if not (fields := read(pid, "stat").rpartition(")")[2].split()):
        return Stat()
    cpu_ns, code = sum(map(int, fields[11:15])) * _TICK_NS, range(*map(int, fields[23:25]))
    return Stat(fields[0], int(fields[1]), int(fields[6]), cpu_ns, int(fields[19]), code)


def status(pid: int) -> dict[str, list[str]]:
    """The words after each label of /proc/PID/status."""
    lines = (line.partition(":") for line in read(pid, "status").split("\n"))
    return {label: value.split() for label, _, value in lines if label}


def live_threads(pid: int) -> list[int]:
    try:
        tids = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []
    # A main thread that has exited stays listed as long as another runs.
    return [tid for tid in tids if tid != pid or stat(pid).state not in "ZX"]


def thread_count(pid: int) -> int | None:
    """The folder has a link for each thread, and two more. It costs the same for any number."""
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2 or None
    except OSError:
        return None


def thread_name(tid: int) -> str:
    return read(tid, "comm").removesuffix("\n")


def executable_mappings(pid: int, tid: int, now: int) -> list[Mapped]:
    return mappings(pid, tid, now, "x")


def mappings(pid: int, tid: int, now: int, permission: str = "") -> list[Mapped]:
    """Read through a live thread: a main thread that has exited shows no mappings."""
    found = []
    for line in read(tid, "maps").split("\n"):
        fields = line.split(" ", 5)
        if len(fields) == 6 and permission in fields[1]:
            start, end = (int(address, 16) for address in fields[0].split("-"))
            device = os.makedev(*(int(number, 16) for number in fields[3].split(":")))
            offset, inode, path = int(fields[2], 16), int(fields[4]), fields[5].lstrip(" ")
            if start < ABI.user_address_limit:
                found.append(Mapped(now, pid, tid, start, end, offset, device, inode, path))
    return found


def resident_bytes(tid: int) -> int | None:
    fields = read(tid, "statm").split()
    return int(fields[1]) * PAGE_SIZE if fields else None


def proportional_bytes(pid: int) -> int:
    """PSS: shared pages are divided among the processes that share them."""
    return int(_field(read(pid, "smaps_rollup"), "Pss:") or 0) * 1024


def host_faults() -> int:
    """Of all processes since the boot; 0 if the kernel does not count them."""
    return int(_field(read_setting("/proc/vmstat"), "pgfault ") or 0)


def host_switches() -> int:
    return int(_field(read_setting("/proc/stat"), "ctxt ") or 0)


def cpu_nanoseconds(pid: int) -> int:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # as clock_getcpuclockid makes it
    except OSError:
        return 0


def age_nanoseconds(pid: int) -> int | None:
    """Too high by up to a tick; None if the process is gone."""
    if (found := stat(pid)) == Stat():
        return None
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - found.start_ticks * _TICK_NS


def _field(text: str, label: str) -> str:
    return "".join(text.partition(f"\n{label}")[2].split(maxsplit=1)[:1])


def require_own_namespace() -> None:
    try:
        ours = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        ours = False
    if not ours:
        raise UserError(
            "/proc is missing or shows another PID namespace.",
            "Mount this namespace's own: `mount -t proc proc /proc`, or `unshare --mount-proc`.",
        )


def require_profilable(pid: int) -> None:
    if not (labels := status(pid)):
        raise UserError(
            f"No process has PID {pid}.",
            "Look the PID up with `ps` or `pgrep`, in the PID namespace where ebpfprof runs.",
        )
    if (leader := int(labels["Tgid"][0])) != pid:
        raise UserError(
            f"{pid} is a thread of process {leader}.",
            f"Attach to {leader}; `ebpfprof export --thread {pid}` then shows this thread alone.",
        )
    if stat(pid).flags & _KERNEL_THREAD:
        raise UserError(
            f"{pid} is a kernel thread, which runs no program.",
            f"Attach to a user process, or use `perf record -g -p {pid}`.",
        )
    if not (threads := live_threads(pid)):
        raise UserError(
            f"Process {pid} has exited; its parent has not yet waited for it.",
            "Attach to a running process, or start one with `ebpfprof run -- CMD`.",
        )
    require_64_bit(f"/proc/{threads[0]}/exe", f"Process {pid}")


def require_64_bit(executable: str, subject: str) -> None:
    if not leads_to_remote(executable) and read_head(executable, len(_ELF32)) == _ELF32:
        raise UserError(
            f"{subject} is a 32-bit program, and ebpfprof unwinds only 64-bit ones.",
            "Profile a 64-bit build of it.",
        )
