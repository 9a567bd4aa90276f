import os

import pytest

from ebpfprof.capture.kernel import host
from ebpfprof.capture.kernel.release import hardens_usercopy, upstream_version
from ebpfprof.common.errors import UserError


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
