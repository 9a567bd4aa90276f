"""Finds the parts of CRuby that the compiler has inlined or left without a name."""

import re
from collections.abc import Iterator

import iced_x86 as iced
import msgspec

from ebpfprof.arch.x86_64.listing import Listing, displacements
from ebpfprof.runtimes.ruby.worker import RubyHooks
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.elf.records import own_relocations
from ebpfprof.worker.jobs.sites import Argument, FindSites, Marker, Site, Sites
from ebpfprof.worker.symbolize.sources import SymbolSources

_R_X86_64_DTPMOD64 = 16
_MAX_SLOTS = 64
_MAX_EVAL_BYTES = 4096
_REACH = 1 << 17
# gc_enter and gc_exit set and clear objspace->flags.during_gc, in 3.1 a bit 16 bytes in.
_SETS_FLAG = re.compile(rb"\x80[\x48-\x4f]\x24?\x10\x20")
_DURING_GC = 0x20
_NEAR = 3
# RUBY_INTERNAL_EVENT_GC_ENTER and _EXIT, as the second argument of a call.
_EVENTS = {"enter": 0x2000000, "exit": 0x4000000}
_MOVE_TO_ESI = b"\xbe"


def _thread_local_words(elf: ElfFile) -> int:
    sections = [s for s in elf.sections if s.name in (".tdata", ".tbss")]
    extents = [(section.address, section.address + section.size) for section in sections]
    size = max(end for _, end in extents) - min(extents)[0] if extents else 8 * _MAX_SLOTS
    return min(size // 8, _MAX_SLOTS)


def _module_id(elf: ElfFile) -> int:
    """Where the loader writes the library's number among the thread-local blocks."""
    if elf.program_header("PT_INTERP") or not elf.dynamic:
        return 0
    own = own_relocations(elf, _R_X86_64_DTPMOD64)
    if not len(own):
        raise BadBinary("its thread-local variables cannot be found")
    return int(own["slot"][0])


def _callee(elf: ElfFile, sources: SymbolSources, name: str) -> tuple[int, int]:
    """The start and size of what a function calls last on its straight path."""
    if (function := sources.find(name)) is None:
        return 0, 0
    code, target = elf.read(function.address, min(function.size, _MAX_EVAL_BYTES)), 0
    for instruction in iced.Decoder(64, code, ip=function.address):
        flow, destination = instruction.flow_control, instruction.near_branch_target
        leaves = not 0 <= destination - function.address < function.size
        tail_call = flow == iced.FlowControl.UNCONDITIONAL_BRANCH and leaves
        if tail_call or flow == iced.FlowControl.CALL:
            target = destination
        if tail_call or flow == iced.FlowControl.RETURN:
            break
    start, end = sources.extents.around(target) or (0, 0)
    return (start, end - start) if start == target else (0, 0)


class RubyOnX86(RubyHooks):
    def find_settings(self, series: str, elf: ElfFile, sources: SymbolSources) -> dict[str, int]:
        context, loop = sources.find("ruby_current_ec"), sources.find("rb_vm_exec")
        first, count = (context.address // 8, 1) if context else (0, _thread_local_words(elf))
        start, size = (loop.address, loop.size) if loop else _callee(elf, sources, "rb_iseq_eval")
        found = {"module_id": _module_id(elf), "first_slot": first, "slot_count": count}
        return found | {"loop_start": start, "loop_size": size}

    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        listing = Listing(elf, sources)
        modular = listing.address("rb_gc_get_objspace")
        job = job if modular else msgspec.structs.replace(job, addresses=_slow_paths(listing))
        sites = job.search(elf, sources)
        sites.symbols.update(_numbers(listing))
        if modular:
            sites.markers.extend([*_event_markers(listing), *_cache_miss_markers(listing)])
        else:
            sites.markers.extend(_pause_markers(listing))
        return sites


HOOKS = RubyOnX86()


def _numbers(listing: Listing) -> dict[str, int]:
    """Offsets that the binary's own getters use."""
    found = {}
    if count := displacements(listing.function(listing.address("rb_gc_count"))):
        found["count"] = count[-1]
        holder = (
            displacements(listing.function(listing.address("rb_gc_get_objspace"))) or count[:-1]
        )
        if holder:
            found["objspace"] = holder[-1]
    name = listing.function(listing.address("rb_mod_name"))
    if reads := [each for each in name if each.is_ip_rel_memory_operand and not each.is_call_near]:
        found["classpath_id"] = reads[0].ip_rel_memory_address
    if members := displacements(name):
        found["classpath"] = members[0]
    return found


def _slow_paths(listing: Listing) -> dict[str, int]:
    """3.1's allocators call one function of their own, when a page of slots is used up."""
    found = {}
    for kind in ("protected", "unprotected"):
        callees = listing.callees(listing.address(f"rb_wb_{kind}_newobj_of"))
        own = {callee for callee in callees if listing.start_of(callee) == callee}
        if len(own := {callee for callee in own if len(listing.function(callee)) > 32}) == 1:
            found[f"slow_{kind}"] = own.pop()
    return found


def _pause_markers(listing: Listing) -> Iterator[Marker]:
    """3.1 tells its JIT compiler of each pause, by a call beside the change of the flag."""
    start, code = listing.text_around(listing.address("rb_gc_count"), _REACH)
    functions = {listing.start_of(start + match.start()) for match in _SETS_FLAG.finditer(code)}
    for function in sorted(functions)[:64]:
        body = listing.function(function)
        for index, each in enumerate(body):
            if each.memory_displacement != 16 or each.op1_kind != iced.OpKind.IMMEDIATE8:
                continue
            if (each.mnemonic, each.immediate8) == (iced.Mnemonic.OR, _DURING_GC):
                name, beside = "enter", body[max(0, index - _NEAR) : index][::-1]
            elif (each.mnemonic, each.immediate8) == (iced.Mnemonic.AND, 0xFF ^ _DURING_GC):
                name, beside = "exit", body[index : index + _NEAR]
            else:
                continue
            branching = [i for i in beside if i.flow_control != iced.FlowControl.NEXT]
            call = branching[0] if branching and branching[0].is_call_near else each
            if site := listing.site(call):
                yield Marker("ruby", name, site)


def _event_markers(listing: Listing) -> Iterator[Marker]:
    """3.4 calls rb_gc_event_hook with these events, but also for each object that it frees."""
    start, code = listing.text_around(listing.address("rb_gc_count"), _REACH)
    for name, event in _EVENTS.items():
        for match in list(re.finditer(_MOVE_TO_ESI + event.to_bytes(4, "little"), code))[:64]:
            address = start + match.start()
            if any(each.ip == address for each in listing.function(address)):
                yield from (Marker("ruby", name, site) for site in listing.sites_before(address))


def _cache_miss_markers(listing: Listing) -> Iterator[Marker]:
    """3.4's call for another page of slots. Its arguments: the heap's number, and the class,
    which `newobj_of` keeps in a register that `newobj_alloc` has saved."""
    kept = [
        each.op0_register
        for each in listing.function(listing.address("newobj_of"))[:16]
        if each.mnemonic == iced.Mnemonic.MOV and each.op1_register == iced.Register.RSI
    ]
    depth, saved_at, miss = 0, None, listing.address("newobj_cache_miss")
    prologue = True
    for each in listing.function(listing.address("newobj_alloc")):
        prologue &= each.flow_control == iced.FlowControl.NEXT
        if prologue and each.mnemonic == iced.Mnemonic.PUSH:
            depth += 8
            saved_at = depth if each.op0_register in kept else saved_at
        elif prologue and (each.mnemonic, each.op0_register) == (
            iced.Mnemonic.SUB,
            iced.Register.RSP,
        ):
            depth += each.immediate(1)
        elif each.is_call_near and each.near_branch_target == miss and (site := listing.site(each)):
            kind = (
                Argument("rsp", depth - saved_at, in_memory=True) if saved_at else Argument(size=0)
            )
            caller = Argument("rsp", depth, in_memory=True)
            arguments = (Argument("rdx"), kind, caller)
            yield Marker("ruby", "miss", Site(site.address, site.offset, True, depth, arguments))
