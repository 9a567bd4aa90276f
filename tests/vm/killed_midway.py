"""Kills a process that does nothing but set and remove breakpoints, until the kernel has left some.

It leaks uprobes in the kernel, so it is meant for a guest.
"""

import os
import random
import signal
import subprocess
import time

from elftools.elf.elffile import ELFFile

from ebpfprof.capture.kernel.uprobes import Breakpoint, load_empty_program
from ebpfprof.capture.probes.backends import Group, MultiLinks, ProbedFile
from ebpfprof.capture.probes.sweeper import Sweeper
from tests.vm.traces import changed_code, eventually_empty

LIBRARY = "/usr/lib/x86_64-linux-gnu/libc.so.6"
LEAKS = 3


def cycle(group, pid, tell):
    sweeper = Sweeper()
    sweeper.cover(group)
    os.kill(child := sweeper._child.pid, signal.SIGSTOP)  # So that the leak can be seen first.
    os.write(tell, b"%d" % child)
    while True:
        os.close(*MultiLinks().attach(group, pid))


def main():
    with open(LIBRARY, "rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        offsets = sorted({s["st_value"] for s in symbols if s.name.startswith("posix_spawn")})
        breakpoints = tuple(Breakpoint(offset, 0, 0) for offset in offsets)
        program = load_empty_program(MultiLinks.attach_type)
        group = Group(program, ProbedFile(file.fileno()), breakpoints, False)
    target, (told, tell), leaks = subprocess.Popen(["sleep", "1d"]), os.pipe(), 0
    while leaks < LEAKS:
        if not (profiler := os.fork()):
            cycle(group, target.pid, tell)
        sweeper = int(os.read(told, 16))
        time.sleep(random.uniform(0.05, 0.1))
        os.kill(profiler, signal.SIGKILL)
        os.waitpid(profiler, 0)
        left = changed_code(target.pid)
        leaks += bool(left)
        os.kill(sweeper, signal.SIGCONT if left else signal.SIGKILL)
        eventually_empty(lambda: changed_code(target.pid))
    assert target.poll() is None
    target.kill()
    print(f"{leaks} leaks were swept")


if __name__ == "__main__":
    main()
