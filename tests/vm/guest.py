"""Run a command as root on another kernel, in an emulated machine that sees this one's files."""

import compileall
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests import needs
from tests.vm import kernels

CHOSEN = os.environ.get("EBPFPROF_KERNELS", "6.1").split()
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "fuse"]
KERNEL_OPTIONS = [
    *("console=ttyS0", "loglevel=5", "panic=-1", "oops=panic", "reboot=t"),
    # QEMU 7.2's cmpxchg16b can leave garbage in RFLAGS, and the slab allocator uses it constantly.
    "clearcpuid=cx16",
    # The rest only makes emulation faster, or keeps a busy host from upsetting the guest's clock.
    *("mitigations=off", "cryptomgr.notests", "init_on_alloc=0", "tsc=reliable", "no_timer_check"),
]
KERNEL_FAULT = re.compile(r"WARNING:|BUG:|Oops|Kernel panic|Call Trace:|detected stall")
EMPTY_IN_GUEST = ("/tmp/", "/var/tmp/", "/var/cache/")


class GuestError(Exception):
    """The kernel complained, or the command did not end."""


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    kernel_log: str


def run(
    series,
    command,
    *,
    out=None,
    share=(),
    timeout=150,
    cpus=2,
    options=(),
    echo=False,
    systemd=False,
):
    """Boot the kernel `series` and run `command` in the current folder.

    The host's files are read-only. /tmp, /var/tmp, /var/cache and /run are writable and start empty
    but for the paths in `share` and in `command`. The guest's $OUT is the host's folder `out`.
    With `systemd`, that is the first process, and the command is its only service but the journal.
    """
    kernel = needs.file(kernels.KERNELS / series).resolve()
    command = [str(word) for word in command]
    # The guest can save no bytecode, and compiles slowly.
    compileall.compile_dir(needs.REPOSITORY / "ebpfprof", quiet=2)
    with tempfile.TemporaryDirectory(prefix="ebpfprof-vm-") as name:
        job = Path(name)
        write_job(job, command, share)
        if systemd:
            write_units(job / "units")
        qemu = [
            needs.tool("qemu-system-x86_64"),
            # With a thread for each CPU, QEMU 7.2 now and then runs code that another CPU has just
            # patched, and the kernel dies on a breakpoint that is no longer there.
            *("-accel", "tcg,thread=single"),
            *("-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"),
            *("-cpu", "Nehalem", "-smp", str(cpus), "-m", "2G", "-serial", f"file:{job}/console"),
            *("-kernel", kernel / "vmlinux", "-initrd", write_initramfs(job, kernel)),
            *("-append", " ".join([*KERNEL_OPTIONS, tsc_option(), *options])),
            *export("host", "/", "readonly=on"),
            *export("job", job),
            *export("out", out or tempfile.mkdtemp(dir=job)),
        ]
        emulate(qemu, job, timeout, echo)
        return read_result(job, timeout)


def tsc_option():
    """The guest reads the host's TSC. On a busy host it can measure its rate 30 times too low."""
    bogomips = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[1]
    return f"tsc_early_khz={float(bogomips) * 500:.0f}"


def export(tag, folder, *options):
    path = str(folder).replace(",", ",,")
    settings = [f"path={path}", f"mount_tag={tag}", "security_model=none", "multidevs=remap"]
    return "-virtfs", ",".join(["local", *settings, *options])


def write_job(job, command, share):
    environment = {
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": needs.REPOSITORY,
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_ADDOPTS": "-p no:cacheprovider",
        "LANG": "C.UTF-8",
        "HOME": "/tmp",
        "OUT": "/run/out",
        "EBPFPROF_TOOLS": needs.TOOLS,
        "CI": os.environ.get("CI", ""),
    }
    start = ["/usr/bin/env", "-i", "-C", os.getcwd(), *(f"{k}={v}" for k, v in environment.items())]
    (job / "start").write_text(f"exec {shlex.join([*start, *command])}\n")
    paths = [needs.REPOSITORY, needs.TOOLS, sys.prefix, ".", *share, *command]
    existing = sorted({os.path.abspath(path) for path in paths if os.path.exists(path)})
    (job / "shared").write_text("".join(f"{p}\n" for p in existing if p.startswith(EMPTY_IN_GUEST)))
    for name in ("stdout", "stderr", "console", "dmesg", "status"):
        (job / name).touch()


def write_units(folder):
    folder.mkdir()
    for name in ("systemd-journald.service", "systemd-journald.socket"):
        shutil.copy(needs.file(f"/lib/systemd/system/{name}"), folder)
    for name in ("sysinit", "basic", "shutdown"):
        (folder / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (folder / "job.service").write_text(
        "[Unit]\nWants=systemd-journald.service\nAfter=systemd-journald.service\n"
        "[Service]\nExecStart=/run/bin/busybox sh /run/bin/job\n"
    )


def write_initramfs(job, kernel):
    root = job / "initramfs"
    (root / "modules").mkdir(parents=True)
    shutil.copy(needs.tool("busybox"), root / "busybox")
    Path(shutil.copy(Path(__file__).with_name("init"), root)).chmod(0o755)
    for position, module in enumerate(kernels.load_order(kernel, MODULES)):
        shutil.copy(module, root / f"modules/{position:02}-{module.name}")
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = job / "initramfs.cpio"
    pack = [needs.tool("cpio"), "--quiet", "-o", "-H", "newc", "-F", archive]
    subprocess.run(pack, input=names, text=True, cwd=root, check=True)
    return archive


def emulate(qemu, job, timeout, echo):
    deadline = time.monotonic() + timeout
    with (
        open(job / "stdout", "rb") as stdout,
        open(job / "stderr", "rb") as stderr,
        # setpriv: the guest ends with us, even after kill -9.
        subprocess.Popen(["setpriv", "--pdeathsig=KILL", *qemu], stdin=subprocess.DEVNULL) as guest,
    ):
        try:
            while guest.returncode is None and time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    guest.wait(0.2)
                for source, copy in ((stdout, sys.stdout), (stderr, sys.stderr)) if echo else ():
                    copy.buffer.write(source.read())
                    copy.flush()
        finally:
            guest.kill()


def read_result(job, timeout):
    def text(name):
        return (job / name).read_text(errors="replace")

    log = text("dmesg") or text("console")
    if fault := KERNEL_FAULT.search(log):
        raise GuestError(f"The kernel complained:\n{log[max(0, fault.start() - 1000) :]}")
    if not text("status"):
        ends = "\n".join(text(name)[-3000:] for name in ("console", "stdout", "stderr"))
        raise GuestError(f"The guest stopped early, or did not finish in {timeout:g} s:\n{ends}")
    return Result(int(text("status")), text("stdout"), text("stderr"), log)
