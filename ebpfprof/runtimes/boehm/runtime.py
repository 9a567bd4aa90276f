"""The Boehm-Demers-Weiser collector, under C or any language that uses it."""

from ebpfprof.capture.runtimes.runtime import Runtime
from ebpfprof.worker.jobs.detect_runtimes import Signature


class Boehm(Runtime):
    name = "boehm"
    title = "Boehm GC"
    signature = Signature(marks=("GC_gcollect",))


RUNTIME = Boehm
