"""Who allocates on a BEAM: its Erlang processes, and their functions."""

from functools import cached_property

import msgspec

from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Style, paragraph
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.runtimes.erlang.facts import ErlangUsage, Usage

_VMS_SHOWN = 3
_ROWS_SHOWN = 5
_WINDOWED_BELOW = 0.995
_COLUMNS = [
    Column("words", "WORDS", "count"),
    Column("share", "SHARE", "share"),
    Column("collections", "GCS", "count"),
    Column("pause_ns", "PAUSED", "nanoseconds"),
    Column("binary_bytes", "BINARIES", "bytes"),
]
_PROCESS_COLUMNS = [Column("name", "PROCESS", "name"), *_COLUMNS, Column("heap", "HEAP", "bytes")]
_FUNCTION_COLUMNS = [Column("name", "FUNCTION", "name"), *_COLUMNS]


class ErlangVm(msgspec.Struct):
    pid: int
    coverage: float | None
    processes: list[Usage]
    functions: list[Usage]


class ErlangKeys(msgspec.Struct):
    erlang: list[ErlangVm]


class BeamSection(Section):
    title = "BEAM"

    def lines(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for vm in self._vms[:_VMS_SHOWN]:
            binaries = text.size(sum(usage.binary_bytes for usage in vm.processes))
            heading = (
                f"{self.recording.processes[vm.process].name} {vm.pid}: "
                f"{text.counted(_words(vm), 'word')} on heaps, {binaries} in off-heap binaries"
            )
            if (coverage := self._coverage.get(vm.process, 1.0)) < _WINDOWED_BELOW:
                heading += f", in the {text.percent(coverage)} of the time that was watched"
            processes = [
                [f"{usage.erlang_pid} {usage.name}", *_figures(usage, vm), usage.peak_heap_bytes]
                for usage in vm.processes[:_ROWS_SHOWN]
            ]
            functions = [[usage.name, *_figures(usage, vm)] for usage in vm.functions[:_ROWS_SHOWN]]
            lines += [[]] * bool(lines) + paragraph(heading, width, Style.STRONG)
            lines += Table(_PROCESS_COLUMNS, processes).lines(width)
            lines += Table(_FUNCTION_COLUMNS, functions).lines(width)
        return lines

    def json_keys(self) -> ErlangKeys:
        coverage = self._coverage.get
        vms = [
            ErlangVm(vm.pid, coverage(vm.process), vm.processes, vm.functions) for vm in self._vms
        ]
        return ErlangKeys(vms)

    @cached_property
    def _vms(self) -> list[ErlangUsage]:
        return sorted(self.recording.facts(ErlangUsage).values(), key=_words)[::-1]

    @cached_property
    def _coverage(self) -> dict[int, float]:
        summaries = self.results.gc.summaries
        return {each.process: each.coverage for each in summaries if each.runtime == "erlang"}


def _words(vm: ErlangUsage) -> int:
    return sum(usage.words for usage in vm.processes)


def _figures(usage: Usage, vm: ErlangUsage) -> list[Value]:
    share = usage.words / max(1, _words(vm))
    return [usage.words, share, usage.collections, usage.pause_ns, usage.binary_bytes]


SECTION = BeamSection
