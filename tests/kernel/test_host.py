import os
import subprocess
import sys

import pytest

from ebpfprof.capture.kernel import host
from ebpfprof.capture.kernel.release import hardens_usercopy, upstream_version
from ebpfprof.common.errors import UserError
from tests import descriptors, needs
from tests.kernel import unfit

REQUIRE = """
from ebpfprof.common.errors import UserError
from ebpfprof.capture.kernel.host import require_fit_host
try:
    require_fit_host()
except UserError as error:
    print(error)
"""


def complaint(prefix):
    return subprocess.check_output([*prefix, sys.executable, "-c", REQUIRE], text=True).splitlines()


def locked_down(mode):
    return unfit.after(
        f"mount -t tmpfs none /sys/kernel/security; echo '{mode}' >/sys/kernel/security/lockdown"
    )


def without_locked_memory(allowance_kb):
    setting = unfit.after(
        f"mount -t tmpfs none /mnt; echo {allowance_kb} >/mnt/kb; "
        "mount --bind /mnt/kb /proc/sys/kernel/perf_event_mlock_kb; umount /mnt; ulimit -l 0"
    )
    return [*setting, *unfit.without_capability("ipc_lock")]


def test_a_fit_host_passes_and_keeps_no_descriptor():
    needs.root()
    with descriptors.unchanged():
        host.require_fit_host()


@pytest.mark.parametrize(
    ("prefix", "cause", "remedy"),
    [
        (unfit.as_nobody, "needs root", "sudo"),
        (unfit.without_btf, "BTF", "CONFIG_DEBUG_INFO_BTF"),
        (unfit.without_libbpf, "libbpf cannot be loaded", "apt install libbpf1"),
        (lambda: unfit.without_capability("sys_admin"), "CAP_SYS_ADMIN", "--privileged"),
        (lambda: unfit.without_capability("setuid"), "CAP_SETUID", "CapabilityBoundingSet"),
        (lambda: unfit.without_system_call(321), "refuses the bpf", "seccomp"),
        (lambda: unfit.without_system_call(298), "refuses perf_event_open", "seccomp"),
        (lambda: unfit.without_system_call(437), "openat2 is refused", "RestrictSUIDSGID"),
        (lambda: [needs.tool("unshare"), "--map-root-user"], "user namespace", "on the host"),
        (lambda: [needs.tool("setarch"), "i686"], "this is i686", "x86-64"),
        (lambda: [needs.tool("setarch"), "--uname-2.6"], "too old", "6.1.36"),
        (lambda: locked_down("none integrity [confidentiality]"), "lockdown", "=integrity"),
        (lambda: without_locked_memory(allowance_kb=64), "locked memory is 0 KB", "ulimit -l"),
    ],
)
def test_an_unfit_host_gets_cause_and_remedy(prefix, cause, remedy):
    first, second = complaint(prefix())
    assert cause in first
    assert remedy in second


def test_what_does_no_harm_is_accepted():
    assert complaint(locked_down("none [integrity] confidentiality")) == []
    assert complaint([needs.tool("prlimit"), "--memlock=0"]) == []
    assert complaint(without_locked_memory(allowance_kb=516)) == []


def test_an_old_libbpf_is_refused(tmp_path):
    needs.root()
    source = "int libbpf_major_version() { return 1; } int libbpf_minor_version() { return 0; }"
    compiler = [needs.tool("gcc"), "-shared", "-xc", "-", "-o", tmp_path / "libbpf.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    assert complaint(["env", f"LD_LIBRARY_PATH={tmp_path}"])[0] == "libbpf 1.0 is too old."


@pytest.mark.parametrize(
    ("release", "build", "signature", "expected"),
    [
        ("6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)", "", (6, 1, 27)),
        ("6.1.0-0.deb11.5-amd64", "#1 SMP Debian 6.1.12-1~bpo11+1 (2023-03-05)", "", (6, 1, 12)),
        ("6.8.0-45-generic", "#45-Ubuntu SMP", "Ubuntu 6.8.0-45.45-generic 6.8.12", (6, 8, 12)),
        ("6.1.29-47.49.amzn2023.x86_64", "#1 SMP PREEMPT_DYNAMIC", "", (6, 1, 29)),
        ("6.13-rc1", "#1 SMP", "", (6, 13, 0)),
    ],
)
def test_the_upstream_version_is_found(release, build, signature, expected):
    assert upstream_version(release, build, signature) == expected


@pytest.mark.parametrize(
    ("release", "command_line", "refused"),
    [
        ("6.1.35", "", True),
        ("6.1.36", "", False),
        ("6.2.16", "", True),
        ("6.3.9", "", True),
        ("6.3.10", "", False),
        ("6.4.0", "", False),
        ("6.1.35", "quiet hardened_usercopy=off", False),
        ("6.1.35", "hardened_usercopy=off hardened_usercopy=on", True),
    ],
)
def test_kernels_that_can_hang_are_refused(monkeypatch, release, command_line, refused):
    uname = os.uname_result(("Linux", "host", release, "#1 SMP", "x86_64"))
    monkeypatch.setattr(os, "uname", lambda: uname)
    monkeypatch.setattr(host, "read_setting", lambda path: command_line * (path == "/proc/cmdline"))
    if refused:
        with pytest.raises(UserError, match=f"Linux {release} can hang"):
            host.check_kernel()
    else:
        assert host.check_kernel() == f"Linux {release}"


def test_a_kernel_built_without_hardened_usercopy_cannot_hang():
    assert hardens_usercopy("", "CONFIG_HARDENED_USERCOPY=y")
    assert not hardens_usercopy("", "# CONFIG_HARDENED_USERCOPY is not set")
