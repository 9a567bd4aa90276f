"""Turns a runtime's points into probes, and their events into instructions for BPF."""

from collections import defaultdict
from collections.abc import Iterable

from ebpfprof.capture.collectors.gc.subexpressions import (
    operands_left,
    operands_taken,
    reuse_subexpressions,
)
from ebpfprof.capture.collectors.records import pack_tag
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.probes.probe import Probe, Stay
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.runtimes.gc.observer import Point
from ebpfprof.capture.runtimes.gc.values import Instruction, constant
from ebpfprof.worker.jobs.sites import Site


class PointCompiler:
    def __init__(self, bpf: BpfObject) -> None:
        self._types = bpf.types
        self._map = bpf.maps["gc_code"]
        self._operations = bpf.types.enum("gc_operation")
        self._tag, evaluation = bpf.types.struct("gc_tag"), bpf.types.struct("evaluation")
        self._max_operands = evaluation["operands"].shape[0]
        self._max_locals = evaluation["locals"].shape[0]
        self._placed: dict[tuple[Instruction, ...], tuple[int, set[Binary]]] = {}
        """Where each piece of code starts in the map, and the binaries that use it."""

    def probes(self, points: Iterable[Point], binary: Binary, runtime: int) -> list[Probe]:
        """Points at the same address share a probe, and run in the order given."""
        merged: defaultdict[Site, list[Point]] = defaultdict(list)
        for point in points:
            for site in point.location.sites:
                merged[site].append(point)
        probes = []
        for site, here in merged.items():
            code = tuple(each for point in here for each in _instructions(point, self._max_locals))
            start = self._place(code, binary)
            members = {"start": start, "end": start + len(code), "runtime": runtime}
            tag = pack_tag(self._tag, members)
            probes.append(Probe(here[-1].program, binary, site, tag, stay=_stay(here)))
        return probes

    def _place(self, code: tuple[Instruction, ...], binary: Binary) -> int:
        if code not in self._placed:
            self._forget_released()
            start, depth = self._room_for(len(code)), 0
            for index, (operation, operand) in enumerate(code, start):
                depth += operands_left(operation) - operands_taken(operation)
                if depth > self._max_operands:
                    raise OverflowError("a value is nested too deeply")
                opcode = self._operations[f"OP_{operation.upper()}"]
                encoded = {"operation": opcode, "operand": self._number(operation, operand)}
                self._map.put(index, encoded)
            self._placed[code] = start, set()
        start, users = self._placed[code]
        users.add(binary)
        return start

    def _forget_released(self) -> None:
        """Instructions hold addresses, so each program with a runtime linked in needs its own."""
        for code, (_, binaries) in list(self._placed.items()):
            binaries.difference_update([binary for binary in binaries if binary.fd is None])
            if not binaries:
                del self._placed[code]

    def _room_for(self, size: int) -> int:
        taken = sorted((start, len(code)) for code, (start, _) in self._placed.items())
        free = 0
        for start, length in (*taken, (self._map.entries, 0)):
            if start - free >= size:
                return free
            free = max(free, start + length)
        raise OverflowError("there are too many different builds of runtimes")

    def _number(self, operation: str, operand: int | str) -> int:
        if isinstance(operand, int):
            return operand
        if operation == "constant":
            enum, _, member = operand.partition(".")
            return self._types.enum(enum)[member]
        if operation == "register":
            return self._types.offset("cpu_registers", operand)
        return (self._types.struct("gc_fields").names or ()).index(operand)


def _instructions(point: Point, max_locals: int) -> list[Instruction]:
    body = [instruction for event in point.events for instruction in event]
    if point.when is None:
        return reuse_subexpressions(body, max_locals)
    code = reuse_subexpressions([*constant(point.when).code, ("guard", 0), *body], max_locals)
    guard = code.index(("guard", 0))
    code[guard] = "guard", len(code) - guard - 1
    return code


def _stay(points: list[Point]) -> Stay:
    """Points that can be hit within a pause stay armed after the window, until the pause ends."""
    if any(point.always for point in points):
        return Stay.ALWAYS
    return Stay.WINDOW if points[0].hot else Stay.LINGER
