"""The Boehm-Demers-Weiser collector, under C or any language that uses it."""

from ebpfprof.runtimes.runtime import Runtime
from ebpfprof.worker.jobs.survey import Clues


class Boehm(Runtime):
    name = "boehm"
    title = "Boehm GC"
    clues = Clues(marks=("GC_gcollect",))


RUNTIME = Boehm
