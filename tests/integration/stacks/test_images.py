"""What /proc may add to the kernel's news of mappings."""

import subprocess
import time

from ebpfprof.capture.kernel.sideband import Sideband
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.process.deferred import DeferredProcesses
from ebpfprof.capture.process.images import Images
from ebpfprof.capture.process.space import AddressSpace, Mapping
from ebpfprof.common.units import SECOND
from tests import needs, profiling


def test_a_second_look_fills_holes_and_does_not_run_ahead_of_the_news():
    """Or samples from before a library was replaced would get the new one's names."""
    needs.root()
    sideband, binaries = Sideband(), Binaries()
    images, pipes = (
        Images(sideband, binaries, DeferredProcesses(system_wide=False, in_storms=False)),
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with profiling.started(["sh", "-c", "echo; read _"], **pipes) as target:
        target.stdout.readline()
        image = images.adopt(target.pid, now := time.monotonic_ns())
        program, library, *_ = image.space.mappings
        earlier = Mapping(library.start, library.end, library.start, program.binary)
        image.space = AddressSpace().plus(earlier)
        images.reread(image, now + 2 * SECOND)
    sideband.unfollow()
    assert image.space.find(program.start).binary is program.binary
    assert image.space.find(library.start).binary is program.binary
    binaries.release_except(set())
