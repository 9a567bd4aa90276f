"""Probes a process of our own, to learn what a hit costs here and whether return probes are safe.

Since Linux 6.11 a return probe makes the target call the kernel, and until 6.12.14 and 6.13.3 a
seccomp filter kills it for that. Distributions have taken one change without the other.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ebpfprof.arch import ABI
from ebpfprof.capture.kernel import uprobes
from ebpfprof.capture.kernel.uprobes import Breakpoint
from ebpfprof.capture.probes.backends import Backend, Group, ProbedFile
from ebpfprof.capture.probes.probe import CannotProbe, HitCosts

_SECONDS = 30
SECCOMP_HAZARD = (
    "on this kernel a return probe kills a process that has a seccomp filter, "
    "which is mended in Linux 6.12.14 and 6.13.3"
)


class Calibration(NamedTuple):
    costs: HitCosts
    return_hazard: str | None


def calibrate(backend: Backend, close_later: Callable[[int], object]) -> Calibration:
    with ExitStack() as cleanup:
        code = os.memfd_create("ebpfprof-calibration")
        cleanup.callback(os.close, code)
        os.write(code, ABI.calibration_code)
        program = uprobes.load_empty_program(backend.attach_type)
        cleanup.callback(os.close, program)
        script = Path(__file__).with_name("calibration_target.py")
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(code), str(ABI.sys_uretprobe)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[code],
            start_new_session=True,
        )
        cleanup.enter_context(child)
        cleanup.callback(child.kill)
        bare, *entries, paired = ABI.calibration_functions
        for offsets, returning in ((entries, False), ([paired], True)):
            breakpoints = tuple(Breakpoint(offset, 0, 0) for offset in offsets)
            group = Group(program, ProbedFile(code), breakpoints, returning)
            for fd in backend.attach(group, child.pid):
                cleanup.callback(close_later, fd)
        asked = b"".join(b"%d\n" % offset for offset in (bare, *entries, paired))
        try:
            times = list(map(int, child.communicate(asked, _SECONDS)[0].split()))
        except subprocess.TimeoutExpired:
            times = []
    if len(times) < 3:
        raise CannotProbe("a trial of probes on a process of our own failed")
    emulated, stepped, *returned = (max(1, time - times[0]) for time in times[1:])
    if not returned:
        return Calibration(HitCosts(emulated, stepped), SECCOMP_HAZARD)
    return Calibration(HitCosts(emulated, stepped, max(1, returned[0] - emulated)), None)
