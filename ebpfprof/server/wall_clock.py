"""A live recording's times by the host's clock, which a back end compares with its own."""

import time

from ebpfprof.common.units import SECOND
from ebpfprof.output.formats.pprof import Header


def _boot_time_ns() -> int:
    return time.time_ns() - time.monotonic_ns()


_BOOT_TIME_AT_START_NS = _boot_time_ns()


def corrected(header: Header) -> Header:
    """A recording's clock misses a suspend, and the step that NTP makes soon after a boot."""
    step_s = round((_boot_time_ns() - _BOOT_TIME_AT_START_NS) / SECOND)
    return header._replace(unix_ns=header.unix_ns + step_s * SECOND)
