"""A debugger's breakpoint works where a probe was, and leaves nothing behind."""

import os
import shutil

import pytest

from ebpfprof.capture.kernel.tracefs import Tracefs
from ebpfprof.capture.kernel.uprobes import has_uprobe_multi
from ebpfprof.capture.process.procfs import executable_mappings
from ebpfprof.worker.jobs.sites import FindSites
from tests import needs, profiling
from tests.integration import harm
from tests.integration.probes.running import PIPES, target
from tests.vm.traces import changed_code, eventually_empty

STOPS = 3


def await_probe_in_free(pid):
    """The address of a breakpoint of ours that every call of `free` meets."""
    libc = next(m for m in executable_mappings(pid, pid, 0) if "/libc.so" in m.path)
    with open(libc.path, "rb") as file:
        site = FindSites(functions={"free": 1}).run([file.fileno()]).function("free").entry
    address = libc.start - libc.offset + site.offset
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        eventually_empty(lambda: os.pread(memory.fileno(), 1, address) != b"\xcc")
    return address


def debug(pid, address, kept):
    """Returns how often the program stopped there. Kept events take some grace periods to go."""
    commands = [f"break *{address:#x}", *["continue"] * STOPS, "delete", "detach"]
    flags = ["-nx", "-q", "-iex", "set debuginfod enabled off", "--readnever", "-p", pid]
    with profiling.started([needs.tool("gdb"), *flags], **PIPES) as gdb:
        eventually_empty(lambda: kept and kept & Tracefs().defined())
        return gdb.communicate("\n".join(commands))[0].count("Breakpoint 1, ")


@pytest.mark.parametrize("attempt", range(harm.ROUNDS))
@pytest.mark.parametrize(("budget", "way"), [("3", ""), ("off", ""), ("off", "kept")])
def test_a_breakpoint_at_a_probe_stops_the_program(build, tmp_path, budget, way, attempt):
    """The sibling is probed in the same library, and would keep the kernel's claim on the traps."""
    program, flags = build("probed.c", "-pthread"), ["--no-web", "--max-overhead", budget]
    # The claim is on the file, so other tests' profilers must not have probes in it.
    shutil.copy(needs.LIBRARIES / "libc.so.6", tmp_path)
    command = ["env", f"LD_LIBRARY_PATH={tmp_path}", program, "seldom", 100]
    env, others = {"EBPFPROF_UPROBES": way}, Tracefs().defined()
    with (
        target(*command) as debugged,
        target(*command) as sibling,
        profiling.attached(
            tmp_path / "r", debugged.pid, sibling.pid, flags=flags, env=env
        ) as profile,
    ):
        address = await_probe_in_free(debugged.pid)
        kept = Tracefs().defined() - others if way or not has_uprobe_multi() else set()
        assert debug(debugged.pid, address, kept) == STOPS
        eventually_empty(lambda: not changed_code(debugged.pid))
    assert any(f"Process {debugged.pid} was traced" in text for text in profile.report["notices"])
