"""Finds cheap stand-ins for a return instruction, which the kernel would have to single-step."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ebpfprof.arch.machine_code import Flow, Instruction
from ebpfprof.worker.jobs.sites import FIRST_ARGUMENT, RESULT, Argument, Site
from ebpfprof.worker.sites.body import SP, Body
from ebpfprof.worker.sites.callees import Callees
from ebpfprof.worker.sites.placement import MAX_OFFSET, entry_sites, site_at

_MAX_STEPS = 24


class _Held(NamedTuple):
    """Where two values are just before an instruction runs; None if they are nowhere yet."""

    result: Argument | None
    frame: Argument | None = Argument(SP)
    """The place of the return address."""


class Epilogues:
    """Walks back from a way out to the last instructions that the kernel emulates."""

    def __init__(self, body: Body) -> None:
        self._elf, self._body = body.elf, body
        self._ending_at = {each.end: each for each in body.instructions.values()}
        self._jumps_to: defaultdict[int, list[Instruction]] = defaultdict(list)
        for each in body.instructions.values():
            if each.flow in (Flow.BRANCH, Flow.JUMP):
                self._jumps_to[each.target].append(each)
        # A switch may jump to any instruction.
        self._traceable = all(jump in body.leaving for jump in self._jumps_to[0])

    def sites_before(
        self, way_out: Instruction, passed: Argument | None = None
    ) -> list[Site] | None:
        """Each call that leaves there passes one of these, and calls nothing after it.

        Their argument is the result, if a register holds it. A tail call's result is `passed`.
        """
        held = _Held(RESULT if way_out.flow is Flow.RETURN else passed)
        if way_out.flow is Flow.BRANCH:
            return self._passing(way_out, way_out.condition, held, 0)
        return self._reaching(way_out, held, _MAX_STEPS)

    def _reaching(self, here: Instruction, held: _Held, steps: int) -> list[Site] | None:
        itself = self._at(here, held)
        if itself and (here.emulated or self._is_rare(held)):
            return itself
        if not steps or here.address == self._body.start or not self._traceable:
            return itself
        ways = [self._passing(*way, held, steps - 1) for way in self._predecessors(here)]
        sites = [site for way in ways for site in way or ()]
        better = any(site.emulated for site in sites) or not itself
        return sites if ways and all(ways) and better else itself

    def _passing(
        self, here: Instruction, condition: int | None, after: _Held, steps: int
    ) -> list[Site] | None:
        if here.flow is Flow.BRANCH and condition is None:
            return None
        if here.flow in (Flow.BRANCH, Flow.JUMP):
            return self._at(here, after, condition)
        before = self._held_before(here, after)
        return self._reaching(here, before, steps) if before else None

    def _predecessors(self, here: Instruction) -> Iterator[tuple[Instruction, int | None]]:
        """What can run just before it; a branch comes with the condition for leading there."""
        yield from ((jump, jump.condition) for jump in self._jumps_to[here.address])
        previous = real = self._ending_at.get(here.address)
        while real and real.is_padding and not self._jumps_to[real.address]:
            real = self._ending_at.get(real.address)
        if previous and real and real.flow in (Flow.NEXT, Flow.BRANCH, Flow.CALL):
            yield previous, None if previous.condition is None else previous.condition ^ 1

    def _is_rare(self, held: _Held) -> bool:
        """A single step on a rare path costs less than a probe on the hot branch before it."""
        return False

    def _held_before(self, here: Instruction, after: _Held) -> _Held | None:
        """None if no probe may come before this instruction."""
        return None if here.flow is Flow.CALL else _Held(*(_undone(here, v) for v in after))

    def _at(
        self, here: Instruction, held: _Held, condition: int | None = None
    ) -> list[Site] | None:
        result = held.result
        arguments = (result,) if result and result.base and not result.offset else ()
        site = site_at(self._elf, here, arguments=arguments, condition=condition)
        return [site] if site else None


class ResultEpilogues(Epilogues):
    """Takes only sites that have the result and know the stack's depth."""

    def __init__(self, body: Body, callees: Callees, past_stores: bool, constants_are_rare: bool):
        """Unless `past_stores`, the function has stored all that it will at each site. A constant
        result is rare if it means a failure, as an allocator's does."""
        super().__init__(body)
        self._callees, self._past_stores = callees, past_stores
        self._constants_are_rare = constants_are_rare
        # The entry's probe may be there, and the kernel runs two at one place in no fixed order.
        entry = entry_sites(body, (), stack_grows=False)
        self._avoided = {site.address for site in entry if site.emulated}

    def sites(self, ways_out: list[Instruction]) -> list[Site] | None:
        found: dict[int, Site] = {}
        for way_out in ways_out:
            if (sites := self.sites_before(way_out, FIRST_ARGUMENT)) is None:
                return None
            for site in sites:
                other = found.setdefault(site.address, site)
                if (other.arguments, other.sp_moved) != (site.arguments, site.sp_moved):
                    self._avoided.add(site.address)
                    return self.sites(ways_out)
                if other.condition != site.condition:  # It leads out whichever way it goes.
                    found[site.address] = replace(site, condition=None)
        return list(found.values())

    def _is_rare(self, held: _Held) -> bool:
        return self._constants_are_rare and held.result is not None and not held.result.base

    def _held_before(self, here: Instruction, after: _Held) -> _Held | None:
        if here.flow is Flow.CALL:
            copies = self._past_stores and self._callees.returns_first_argument(here)
            return _Held(FIRST_ARGUMENT, after.frame) if copies and after.result == RESULT else None
        if here.effect.stores and not self._past_stores:
            return None
        return super()._held_before(here, after)

    def _at(
        self, here: Instruction, held: _Held, condition: int | None = None
    ) -> list[Site] | None:
        result, frame = held
        if result is None or frame is None or here.address in self._avoided:
            return None
        depth = frame.offset if frame.base == SP else self._body.depths.get(here.address)
        site = site_at(self._elf, here, sp_moved=depth, arguments=(result,), condition=condition)
        return [site] if site and depth is not None else None


def _undone(instruction: Instruction, value: Argument | None) -> Argument | None:
    """Where a value was before the instruction ran, if it was anywhere."""
    written, copy, _ = instruction.effect
    if value is None or not value.base or value.base not in written:
        return value
    if copy and copy[0] == value.base and abs(value.offset + copy[2]) < MAX_OFFSET:
        return Argument(copy[1], value.offset + copy[2])
    return None
