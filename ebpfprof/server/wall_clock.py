"""Corrects a live profile's timestamp to the wall clock, which a back end checks it against."""

import time

from ebpfprof.common.units import SECOND
from ebpfprof.output.formats.pprof import ProfileHeader


def _boot_time_ns() -> int:
    return time.time_ns() - time.monotonic_ns()


_BOOT_TIME_AT_START_NS = _boot_time_ns()


def corrected(header: ProfileHeader) -> ProfileHeader:
    """A recording's monotonic clock misses suspends, and the step that NTP makes after a boot."""
    step_s = round((_boot_time_ns() - _BOOT_TIME_AT_START_NS) / SECOND)
    return header._replace(unix_ns=header.unix_ns + step_s * SECOND)
