import os
import subprocess
import sys

import pytest

from ebpfprof.capture.kernel import host
from ebpfprof.common.errors import UserError
from tests import descriptors, needs
from tests.integration.kernel import unfit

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
        (lambda: locked_down("none integrity [confidentiality]"), "lockdown", "=integrity"),
        (lambda: without_locked_memory(allowance_kb=64), "locked memory is 0 KB", "ulimit -l"),
    ],
)
def test_an_unfit_host_gets_cause_and_remedy(prefix, cause, remedy):
    first, second = complaint(prefix())
    assert cause in first
    assert remedy in second


def test_an_old_kernel_is_refused(monkeypatch):
    """`setarch --uname-2.6` would not do: Debian and Ubuntu give their version elsewhere."""
    debian_11 = "Linux", "host", "5.10.0-28-amd64", "#1 SMP Debian 5.10.209-2", "x86_64"
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(debian_11))
    with pytest.raises(UserError, match=r"Linux 5\.10\.209 is too old\.\nBoot Linux 6\.1\.36"):
        host.require_fit_host()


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
