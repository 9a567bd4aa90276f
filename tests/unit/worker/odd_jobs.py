"""Jobs that show the worker's state, or misbehave."""

import os
import signal
import sys
from typing import ClassVar

from ebpfprof.common.arrays import U64
from ebpfprof.worker.job import Job


class Double(Job[U64]):
    numbers: U64

    def run(self, files):
        return self.numbers * 2


class Status(Job[dict[str, str]]):
    urgent: ClassVar[bool] = True

    def run(self, files):
        with open("/proc/thread-self/status") as status:
            fields = {key: value.strip() for key, value in (line.split(":", 1) for line in status)}
        return fields | {"environment": " ".join(os.environ), "modules": " ".join(sys.modules)}


class Read(Job[bytes]):
    """Waits for a byte from a pipe."""

    def run(self, files):
        return os.read(files[0], 1)


class UrgentRead(Read):
    urgent: ClassVar[bool] = True


class Hang(Read):
    seconds: ClassVar[float] = 0.2


class UrgentHang(Hang):
    urgent: ClassVar[bool] = True


class Crash(Job[int]):
    urgent: ClassVar[bool] = True

    def run(self, files):
        signal.raise_signal(signal.SIGSEGV)


class Allocate(Job[int]):
    size: int

    def run(self, files):
        return len(bytearray(self.size))


class Once(Job[bytes]):
    """Its result is new whenever it runs. Given a second file, it appends to that."""

    cacheable = True

    tag: int = 0

    def run(self, files):
        if self.tag < 0:
            raise ValueError(os.urandom(8).hex())
        for file in files[1:]:
            os.write(file, b"x")
        return os.urandom(8)


class Lie(Job[int]):
    def run(self, files):
        return "not a number"
