"""What CRuby's walker needs of a binary, which may be stripped."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import msgspec

from ebpfprof.worker.job import Job
from ebpfprof.worker.jobs.code import CodeObject, LineAt, SymbolizeBytecode
from ebpfprof.worker.jobs.sites import FindSites, Sites

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile
    from ebpfprof.worker.symbolize.sources import SymbolSources
    from ebpfprof.worker.symbolize.symbol_table import Definition

_R_X86_64_DTPMOD64 = 16
_MAX_SLOTS = 64
_MAX_EVAL_BYTES = 4096


class RubyPlaces(msgspec.Struct):
    """See `struct ruby` in bpf/runtimes/ruby.h."""

    module_id: int
    first_slot: int
    slot_count: int
    loop_start: int
    loop_size: int


class LocateRuby(Job[RubyPlaces]):
    """Files: the binary."""

    urgent: ClassVar[bool] = True

    def run(self, files: Sequence[int]) -> RubyPlaces:
        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.symbolize.sources import SymbolSources

        with ElfFile(files[0]) as elf:
            sources = SymbolSources.of(elf)
            context, loop = sources.find("ruby_current_ec"), sources.find("rb_vm_exec")
            slots = (context.address // 8, 1) if context else (0, _thread_local_words(elf))
            place = (
                (loop.address, loop.size) if loop else _callee(elf, sources.find("rb_iseq_eval"))
            )
            return RubyPlaces(_module_id(elf), *slots, *place)


class SymbolizeRuby(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.ruby.worker.lines import decode_lines

        return decode_lines(code.lines, code.line_index)


class FindRuby(FindSites):
    def search(self, elf: "ElfFile", sources: "SymbolSources") -> Sites:
        from ebpfprof.arch.x86_64.sites.listing import Listing
        from ebpfprof.runtimes.ruby.worker import sites as ruby

        listing = Listing(elf, sources)
        modular = listing.address("rb_gc_get_objspace")
        job = self if modular else msgspec.structs.replace(self, addresses=ruby.slow_paths(listing))
        sites = FindSites.search(job, elf, sources)
        sites.symbols.update(ruby.numbers(listing))
        if modular:
            sites.markers.extend([*ruby.event_markers(listing), *ruby.cache_miss_markers(listing)])
        else:
            sites.markers.extend(ruby.pause_markers(listing))
        return sites


def _thread_local_words(elf: "ElfFile") -> int:
    sections = [s for s in elf.sections if s.name in (".tdata", ".tbss")]
    extents = [(section.address, section.address + section.size) for section in sections]
    size = max(end for _, end in extents) - min(extents)[0] if extents else 8 * _MAX_SLOTS
    return min(size // 8, _MAX_SLOTS)


def _module_id(elf: "ElfFile") -> int:
    """Where the loader writes the library's number among the thread-local blocks."""
    from ebpfprof.worker.elf.file import PT_INTERP, BadBinary
    from ebpfprof.worker.elf.records import own_relocations

    if elf.program_header(PT_INTERP) or not elf.dynamic:
        return 0
    own = own_relocations(elf, _R_X86_64_DTPMOD64)
    if not len(own):
        raise BadBinary("its thread-local variables cannot be found")
    return int(own["slot"][0])


def _callee(elf: "ElfFile", function: "Definition | None") -> tuple[int, int]:
    """The start and size of what a function calls last on its straight path."""
    from iced_x86 import Decoder, FlowControl

    from ebpfprof.worker.unwind import function_ranges

    if function is None:
        return 0, 0
    code, target = elf.read(function.address, min(function.size, _MAX_EVAL_BYTES)), 0
    for instruction in Decoder(64, code, ip=function.address):
        flow, destination = instruction.flow_control, instruction.near_branch_target
        leaves = not 0 <= destination - function.address < function.size
        tail_call = flow == FlowControl.UNCONDITIONAL_BRANCH and leaves
        if tail_call or flow == FlowControl.CALL:
            target = destination
        if tail_call or flow == FlowControl.RETURN:
            break
    starts, ends = function_ranges(elf)
    found = ends[starts == target]
    return (target, int(found[0]) - target) if len(found) else (0, 0)
