"""A debugger's breakpoint works where a probe was, and leaves nothing behind."""

import subprocess

import pytest

from tests import harm, needs, profiling
from tests.probes.running import target
from tests.vm.traces import changed_code, eventually_empty

STOPS = 3


def probed_addresses(pid):
    """Waits until there are breakpoints in the C library, and finds them by its file."""
    eventually_empty(lambda: not changed_code(pid))
    with open(f"/proc/{pid}/maps") as maps:
        span, _, offset, _, _, path = next(m.split() for m in maps if "r-xp" in m and "libc" in m)
    start, end = (int(address, 16) for address in span.split("-"))
    with open(f"/proc/{pid}/mem", "rb", 0) as memory, open(path, "rb") as file:
        memory.seek(start), file.seek(int(offset, 16))
        pairs = zip(memory.read(end - start), file.read(end - start), strict=False)
        return [start + at for at, (now, clean) in enumerate(pairs) if now != clean]


def debug(pid, addresses):
    """Returns how often the program stopped at one of them."""
    commands = [*(f"break *{at:#x}" for at in addresses), *["continue"] * STOPS, "delete", "detach"]
    flags = ["-nx", "-batch", "-iex", "set debuginfod enabled off", "--readnever", "-p", str(pid)]
    flags += [word for command in commands for word in ("-ex", command)]
    output = subprocess.run([needs.tool("gdb"), *flags], capture_output=True, text=True).stdout
    return output.count("Breakpoint ") - len(addresses)


@pytest.mark.parametrize("attempt", range(harm.ROUNDS))
@pytest.mark.parametrize("budget", ["3", "off"])
def test_a_breakpoint_at_a_probe_stops_the_program(build, tmp_path, budget, attempt):
    """The sibling is probed in the same library, and would keep the kernel's claim on the traps."""
    program, flags = build("probed.c", "-pthread"), ["--no-web", "--max-overhead", budget]
    with (
        target(program, "seldom", 100) as debugged,
        target(program, "seldom", 100) as sibling,
        profiling.attached(tmp_path / "r", debugged.pid, sibling.pid, flags=flags) as profile,
    ):
        addresses = []
        while not addresses:
            addresses = probed_addresses(debugged.pid)
        assert debug(debugged.pid, addresses) == STOPS
        eventually_empty(lambda: not changed_code(debugged.pid))
    assert any(f"Process {debugged.pid} was traced" in text for text in profile.report["notices"])
