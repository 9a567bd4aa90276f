"""The goroutines, with their stacks and the `go` statements that started them."""

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.go.heap.program import Program
from ebpfprof.runtimes.go.heap.spans import SpanTable, rounded
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.spans import Spans

MAIN = "the main goroutine"
# From runtime/runtime2.go.
_IDLE, _RUNNING, _DEAD, _DEAD_EXTRA, _BEING_SCANNED = 0, 2, 6, 11, 0x1000
_FIELDS = (
    *("stack.lo", "stack.hi", "sched.sp", "sched.pc", "sched.g", "syscallsp", "syscallpc"),
    *("atomicstatus", "goid", "gopc"),
)
_MOST_GOROUTINES = 1 << 24
_MOST_PROCESSORS = 1 << 12
_FEW = 8
_MOST_LASTING = 64
_MOST_STACK_BYTES = 1 << 30


class Goroutines:
    """Those that have not ended, in the order of their stacks."""

    def __init__(self, program: Program, table: SpanTable) -> None:
        layout = program.layout("runtime.g", *_FIELDS)
        _, arrays, lengths, room = program.slices()
        likely = (
            table.arenas.holds(arrays) & (room <= 2 * lengths + 64) & (lengths < _MOST_GOROUTINES)
        )
        slices = arrays[likely], lengths[likely], program.memory.gather(arrays[likely])
        self.processors = _processors(program, table, *slices)
        """The addresses of the `p` structures, which hold the timers."""
        everyone = _all(program, layout, *slices)
        rows = program.memory.gather(everyone, layout)
        own = rows["sched.g"] == everyone
        self.everyone: I64 = everyone[own]
        """The addresses of all `g` structures. Those of ended goroutines are kept for new ones."""
        states = rows["atomicstatus"] & (_BEING_SCANNED - 1)
        lows, highs = rows["stack.lo"], rows["stack.hi"]
        live = own & ~np.isin(states, (_IDLE, _DEAD, _DEAD_EXTRA))
        started = live.sum()
        live &= (lows < highs) & (highs - lows <= _MOST_STACK_BYTES) & ((lows | highs) % 8 == 0)
        chosen = np.flatnonzero(live & (table.arenas.covered(lows, highs) == highs - lows))
        chosen = chosen[lows[chosen].argsort()]
        chosen = chosen[np.append(highs[chosen[:-1]] <= lows[chosen[1:]], True)[: len(chosen)]]
        self.unsound = int((~own).sum() + started - len(chosen))
        """Those that are corrupt, or that changed as they were read."""
        rows = rows[chosen]
        self.structures: I64 = everyone[chosen]
        self.lows: I64 = lows[chosen]
        self.highs: I64 = highs[chosen]
        self.ids: I64 = rows["goid"]
        in_call = rows["syscallsp"] != 0
        sp = np.where(in_call, rows["syscallsp"], rows["sched.sp"])
        known = (states[chosen] != _RUNNING) & (sp >= self.lows) & (sp < self.highs) & (sp % 8 == 0)
        self.pointers: I64 = np.where(known, sp, self.lows)
        """The stack pointers. That of a running goroutine is unknown, so all its stack counts."""
        self.pcs: I64 = np.where(in_call, rows["syscallpc"], rows["sched.pc"]) * known
        statements, self.statement_of = np.unique(
            rows["gopc"] * (self.ids != 1), return_inverse=True
        )
        self.statements = program.frames(statements.tolist())
        self._has_main = bool((self.ids == 1).any())

    def holder(self, statement: int) -> str:
        if frames := self.statements[statement]:
            file = (frames[0].file or "").rpartition("/")[2]
            return f"goroutines started by {frames[0].function} {file}:{frames[0].line}"
        return MAIN if statement == 0 and self._has_main else "goroutines started outside Go"

    def lasting(self) -> I64:
        """The oldest of the program's own, from statements that have started only a few."""
        few = np.bincount(self.statement_of, minlength=len(self.statements)) <= _FEW
        for number, frames in enumerate(self.statements):
            few[number] &= not (frames and frames[0].function.startswith("runtime."))
        chosen = np.flatnonzero(few[self.statement_of])
        return chosen[self.ids[chosen].argsort()][:_MOST_LASTING]

    def stack(self, number: int) -> Spans:
        return Spans.of([(self.lows[number], self.highs[number])])


def _all(program: Program, layout: np.dtype, arrays: I64, lengths: I64, firsts: I64) -> I64:
    """`allgs` is the longest slice whose first element points to a `g`, which points to itself."""
    memory = program.memory
    found = np.flatnonzero((memory.gather(firsts, layout)["sched.g"] == firsts) & (firsts > 0))
    if not len(found):
        raise Unreadable("its list of goroutines was not found")
    longest = found[lengths[found].argmax()]
    return np.unique(memory.array(arrays[longest], lengths[longest], np.int64))


def _processors(program: Program, table: SpanTable, arrays: I64, lengths: I64, firsts: I64) -> I64:
    """`allp` is the slice whose elements have the size of a `p`, and their indexes for ids."""
    memory, layout = program.memory, program.layout("runtime.p", "id")
    sizes = rounded(program.structures["runtime.p"].size + np.array([0, 8]))
    likely = np.isin(table.sizes[table.span_at(firsts)], sizes) & table.arenas.holds(firsts)
    for n in np.flatnonzero(likely & (lengths <= _MOST_PROCESSORS)).tolist():
        found = memory.array(arrays[n], lengths[n], np.int64)
        if (memory.gather(found, layout)["id"] == np.arange(len(found))).all():
            return found
    return np.zeros(0, np.int64)
