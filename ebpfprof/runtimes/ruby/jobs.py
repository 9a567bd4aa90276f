"""What CRuby's walker needs of a binary, which may be stripped."""

from collections.abc import Sequence
from importlib import import_module

import msgspec

from ebpfprof import arch
from ebpfprof.worker.job import Job
from ebpfprof.worker.jobs.code import CodeObject, LineAt, SymbolizeBytecode


class RubyPlaces(msgspec.Struct):
    """See `struct ruby` in bpf/runtimes/ruby.h."""

    module_id: int
    first_slot: int
    slot_count: int
    loop_start: int
    loop_size: int


class LocateRuby(Job[RubyPlaces]):
    """Files: the binary."""

    urgent = cacheable = True

    def run(self, files: Sequence[int]) -> RubyPlaces:
        places: RubyPlaces = import_module(f"{__package__}.{arch.NAME}").locate(files[0])
        return places


class SymbolizeRuby(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.ruby.worker import decode_lines

        return decode_lines(code.lines, code.line_index)
