"""Tells a function that passes each call on, as libstdc++'s `new` does, from one that serves it."""

from collections.abc import Collection

from ebpfprof.arch.machine_code import Flow, Instruction
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.sites.body import Body
from ebpfprof.worker.sites.callees import Callees
from ebpfprof.worker.sites.callers import return_sites
from ebpfprof.worker.symbolize.sources import SymbolSources

_MAX_DEPTH = 3
_LONGEST_STANDARD_NEW = 256
_NEVER_RETURNING = ("__cxa_throw", "_ZSt17__throw_bad_allocv", "_Unwind_Resume", "abort")


class Forwarding:
    def __init__(self, elf: ElfFile, sources: SymbolSources, receivers: Collection[str]) -> None:
        self._callees = Callees(elf, sources)
        self._names = {*receivers, *_NEVER_RETURNING}
        self._addresses = {found.address for found in map(sources.find, self._names) if found}
        self._known: dict[tuple[int, int], bool] = {}

    def forwards(self, address: int, depth: int = _MAX_DEPTH) -> bool:
        """Whether no call returns without having called one of the receivers. False if unsure."""
        if (address, depth) not in self._known:
            body = self._callees.body_at(address)
            self._known[address, depth] = body.understood and not self._has_bypass(body, depth)
        return self._known[address, depth]

    def _has_bypass(self, body: Body, depth: int) -> bool:
        work, seen = [body.start], set[int]()
        while work:
            if (here := body.instructions.get(work.pop())) is None or here.address in seen:
                continue
            seen.add(here.address)
            if here in body.leaving:
                if here.flow is Flow.RETURN or not self._is_received(here, depth):
                    return True
            elif here.flow in (Flow.BRANCH, Flow.JUMP):
                if not here.target:
                    return True
                work.append(here.target)
            calls_another = here.flow is Flow.CALL and not self._is_received(here, depth)
            if calls_another or here.flow in (Flow.NEXT, Flow.BRANCH):
                work.append(here.end)
        return False

    def _is_received(self, transfer: Instruction, depth: int) -> bool:
        address, name = self._callees.of(transfer)
        if name in self._names or address in self._addresses:
            return True
        return bool(address and depth and self.forwards(address, depth - 1))


def has_standard_new(elf: ElfFile, sources: SymbolSources) -> bool:
    """Whether a short function calls an imported malloc and, by a pointer, the `new_handler`."""
    callees = Callees(elf, sources)
    for _, site in return_sites(elf, sources, {}, lambda name: name if name == "malloc" else None):
        start, end = sources.extents.around(site.address) or (0, 0)
        if 0 < end - start <= _LONGEST_STANDARD_NEW:
            body = callees.body_at(start).instructions.values()
            if any(each.flow is Flow.CALL and not (each.target or each.slot) for each in body):
                return True
    return False
