"""Finds the parts of CRuby's collector that the compiler has inlined or left without a name."""

import re
from collections.abc import Iterator

import iced_x86 as iced

from ebpfprof.arch.x86_64.sites.listing import Listing, displacements
from ebpfprof.worker.jobs.sites import Argument, Marker, Site

_REACH = 1 << 17
# gc_enter and gc_exit set and clear objspace->flags.during_gc, in 3.1 a bit 16 bytes in.
_SETS_FLAG = re.compile(rb"\x80[\x48-\x4f]\x24?\x10\x20")
_DURING_GC = 0x20
_NEAR = 3
# RUBY_INTERNAL_EVENT_GC_ENTER and _EXIT, as the second argument of a call.
_EVENTS = {"enter": 0x2000000, "exit": 0x4000000}
_MOVE_TO_ESI = b"\xbe"


def numbers(listing: Listing) -> dict[str, int]:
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


def slow_paths(listing: Listing) -> dict[str, int]:
    """3.1's allocators call one function of their own, when a page of slots is used up."""
    found = {}
    for kind in ("protected", "unprotected"):
        callees = listing.callees(listing.address(f"rb_wb_{kind}_newobj_of"))
        own = {callee for callee in callees if listing.start_of(callee) == callee}
        if len(own := {callee for callee in own if len(listing.function(callee)) > 32}) == 1:
            found[f"slow_{kind}"] = own.pop()
    return found


def pause_markers(listing: Listing) -> Iterator[Marker]:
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


def event_markers(listing: Listing) -> Iterator[Marker]:
    """3.4 calls rb_gc_event_hook with these events, but also for each object that it frees."""
    start, code = listing.text_around(listing.address("rb_gc_count"), _REACH)
    for name, event in _EVENTS.items():
        for match in list(re.finditer(_MOVE_TO_ESI + event.to_bytes(4, "little"), code))[:64]:
            address = start + match.start()
            if any(each.ip == address for each in listing.function(address)):
                yield from (Marker("ruby", name, site) for site in listing.sites_before(address))


def cache_miss_markers(listing: Listing) -> Iterator[Marker]:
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
