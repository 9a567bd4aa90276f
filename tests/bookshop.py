"""What any CPU profile of the demo program must show. The truth is demo/bookshop.c."""

import json
import os
import subprocess
import time
from pathlib import Path

from tests import needs

PROGRAM = needs.REPOSITORY / "ebpfprof/demo/bookshop"


def check_recording(ebpfprof, recording, samples):
    """`ebpfprof` is the command line's start, and `samples` the least number expected."""

    def read(*arguments):
        return subprocess.check_output([*ebpfprof, *arguments], cwd="/", text=True)

    cpu = json.loads(read("report", recording, "--json"))["cpu"]
    folded = read("export", recording, "--profile", "cpu", "--format", "folded")
    assert cpu["samples"] >= samples
    assert cpu["complete"] >= 0.99 * cpu["samples"], cpu
    assert cpu["lost"] == 0
    for calls in ("search_catalog;edit_distance", "check_session;hash_password"):
        stacks = [line for line in folded.splitlines() if f";main;handle_request;{calls}" in line]
        assert stacks, folded
        assert all(stack.startswith("bookshop;_start;") for stack in stacks)
    # This one is called back from libc, which has no frame pointers either.
    assert any(
        ";rank_results;" in line and ";compare_books" in line for line in folded.splitlines()
    )
    return folded


def wait_for_cpu(pid, seconds):
    """Until the process has run for this much longer, however loaded the machine is."""

    def used():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    goal = used() + seconds
    while used() < goal:
        time.sleep(0.05)
