"""A guest's run counts only if its kernel kept quiet and the command ended."""

import pytest

from tests.vm import guest


def ended(job, **texts):
    for name in ("stdout", "stderr", "console", "dmesg", "status"):
        (job / name).write_text(texts.get(name, ""))
    return guest.read_result(job, timeout=1)


def test_a_kernel_warning_fails_a_command_that_succeeded(tmp_path):
    with pytest.raises(guest.GuestError, match="uprobes"):
        ended(tmp_path, status="0", dmesg="WARNING: CPU: 1 PID: 9 at kernel/events/uprobes.c:1")


def test_a_guest_that_never_finished_fails_with_its_output(tmp_path):
    with pytest.raises(guest.GuestError, match="halfway"):
        ended(tmp_path, stdout="halfway")
