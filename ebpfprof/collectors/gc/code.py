"""Turns a runtime's points into probes, and their events into instructions for BPF."""

from collections import defaultdict
from collections.abc import Iterable

from ebpfprof.kernel.bpf import BpfObject
from ebpfprof.probes.probe import Probe, Stay
from ebpfprof.process.binaries import Binary
from ebpfprof.runtimes.gc.observer import Point
from ebpfprof.runtimes.gc.values import Instruction, constant
from ebpfprof.worker.jobs.sites import Site

_MAX_OPERANDS = 16  # in bpf/gc_values.h
_OPERANDS_ADDED = {"load": 0, "recall": 0, "remember": -2} | dict.fromkeys(
    ("constant", "argument", "register", "symbol", "thread_pointer"), 1
)


class Code:
    def __init__(self, bpf: BpfObject) -> None:
        self._map = bpf.maps["gc_code"]
        self._operations = bpf.types.enum("gc_operation")
        self._fields = bpf.types.enum("gc_field")
        self._registers = bpf.types.struct("cpu_registers").names or ()
        self._placed: dict[tuple[Instruction, ...], int] = {}
        self._used = 0

    def probes(self, points: Iterable[Point], binary: Binary, runtime: int) -> list[Probe]:
        """Points that share an instruction share a probe, and run in the order given."""
        merged: defaultdict[tuple[Site, bool], list[Point]] = defaultdict(list)
        for point in points:
            for site in point.place.sites:
                merged[site, point.place.returning].append(point)
        probes = []
        for (site, returning), here in merged.items():
            code = tuple(instruction for point in here for instruction in _instructions(point))
            start = self._place(code)
            tag = runtime << 32 | start + len(code) << 16 | start
            probes.append(Probe(here[-1].program, binary, site, tag, returning, _stay(here)))
        return probes

    def _place(self, code: tuple[Instruction, ...]) -> int:
        if code not in self._placed:
            if self._used + len(code) > self._map.entries:
                raise OverflowError("there are too many different builds of runtimes")
            depth = 0
            for index, (operation, operand) in enumerate(code, self._used):
                if (depth := depth + _OPERANDS_ADDED.get(operation, -1)) > _MAX_OPERANDS:
                    raise OverflowError("a value is nested too deeply")
                number = self._operations[f"OP_{operation.upper()}"]
                self._map.put(index, (number, self._number(operation, operand)))
            self._placed[code] = self._used
            self._used += len(code)
        return self._placed[code]

    def _number(self, operation: str, operand: int | str) -> int:
        if isinstance(operand, int):
            return operand
        if operation == "register":
            return 8 * self._registers.index(operand)
        return self._fields[f"FIELD_{operand.upper()}"]


def _instructions(point: Point) -> list[Instruction]:
    body = [instruction for event in point.events for instruction in event.code()]
    if point.when is None:
        return body
    return [*constant(point.when).code, ("guard", len(body)), *body]


def _stay(points: list[Point]) -> Stay:
    """Whatever may happen within a pause waits for its end."""
    if any(point.always for point in points):
        return Stay.ALWAYS
    return Stay.WINDOW if points[0].hot else Stay.LINGER
