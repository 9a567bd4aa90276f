"""Where the CPU time went."""

from collections.abc import Iterator

from ebpfprof.analysis.hotspots import Hotspot, hot_path
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, paragraph
from ebpfprof.output.report.remedies import explain_missing_names, explain_truncation
from ebpfprof.output.report.section import Finding, Section

_WORTH_A_ROW = 0.005
_WORTH_NAMING_A_CALLER = 0.2
_WORTH_ADVICE = 0.01
_WORTH_A_REASON = 0.001
_FEW_SAMPLES = 100


class CpuSection(Section):
    title = "CPU"

    def lines(self, width: int) -> Iterator[Line]:
        cpu = self.results.cpu
        if not cpu.health.weight:
            return
        yield [Span("TOTAL   SELF", Style.FAINT)]
        for rank, spot in enumerate(cpu.hotspots):
            if rank < 3 or cpu.share(spot.self_weight + spot.kernel_weight) >= _WORTH_A_ROW:
                yield self._row(spot, width)
        path, weight = hot_path(cpu.tree)
        names = [text.shorten(label.function, 40) for label in path]
        if len(names) > 8:
            names[2:-5] = [f"({len(names) - 7} more)"]
        if len(names) > 1:
            hottest = f"Hottest path, {text.percent(cpu.share(weight))}: {' > '.join(names)}"
            yield from ([], *paragraph(hottest, width, hang=2))

    def trust(self) -> Iterator[str]:
        health = self.results.cpu.health
        yield f"{text.counted(health.samples, 'sample')}, {health.lost:,} lost"
        if health.samples:
            yield f"{text.percent(health.complete / health.samples)} complete"
        if health.named is not None:
            yield f"{text.percent(health.named)} named"

    def notices(self) -> Iterator[str]:
        cpu, health = self.results.cpu, self.results.cpu.health
        if not health.samples and self.recording.finished:
            yield (
                "No CPU samples: the target was idle, or ran too briefly."
                " Profile it under load, for longer, or with a higher --hz."
            )
        elif health.samples < _FEW_SAMPLES and self.recording.finished:
            yield (
                f"With only {text.counted(health.samples, 'sample')}, the shares are rough."
                " Record for longer, or with a higher --hz."
            )
        if health.lost:
            yield (
                f"{text.counted(health.lost, 'sample')} could not be read in time; their CPU time"
                " is shown as [lost]. Lower --hz, or leave the profiler some CPU."
            )
        for reason, count in health.truncated.items():
            if count >= _WORTH_A_REASON * health.samples:
                stacks = f"{text.counted(count, 'stack')} ({text.percent(count / health.samples)})"
                why = explain_truncation(reason, [module for module, _, _ in health.modules])
                yield f"{stacks} [truncated] {why}"
        for module, _, unnamed in sorted(health.modules, key=lambda m: -m.unnamed_weight)[:3]:
            if (share := cpu.share(unnamed)) >= _WORTH_ADVICE:
                yield explain_missing_names(self.recording, module, share)

    def findings(self) -> list[Finding]:
        cpu = self.results.cpu
        if not cpu.hotspots:
            return []
        spot = cpu.hotspots[0]
        share = text.percent(cpu.share(max(spot.self_weight, spot.kernel_weight)))
        where = "the kernel, entered from " if spot.kernel_weight > spot.self_weight else ""
        sentence = f"{share} of the CPU time is in {where}{text.shorten(spot.label.function, 80)}"
        if spot.callers and spot.callers[0][1] > 0.5:
            caller, part = spot.callers[0]
            mostly = "" if part > 0.9 else "mostly "
            sentence += f", {mostly}called from {text.shorten(caller.function, 80)}"
        module = spot.label.module or None
        return [Finding(f"{sentence}.", "cpu", *spot.label.source, module=module)]

    def _row(self, spot: Hotspot, width: int) -> Line:
        cpu = self.results.cpu
        total, own = (text.percent(cpu.share(w)) for w in (spot.total, spot.self_weight))
        figures, tag = f"{total:>5}  {own:>5}  ", ""
        if spot.label.kind == "kernel":
            tag = " [kernel]"
        elif cpu.share(spot.kernel_weight) >= _WORTH_A_ROW:
            tag = f" [kernel {text.percent(cpu.share(spot.kernel_weight))}]"
        room = width - cells(figures + tag)
        name = fit(spot.label.function, room)
        room -= cells(name)
        callers = ""
        for label, part in spot.callers:
            if part < _WORTH_NAMING_A_CALLER:
                break
            suffix = "" if part > 0.9 else f" ({text.percent(part)})"
            left = room - cells(f"{callers} <- {suffix}")
            if left < cells(label.function) and (callers or left < 16):
                break
            callers += f" <- {fit(label.function, left)}{suffix}"
        return [Span(figures), Span(name, Style.STRONG), Span(tag), Span(callers, Style.FAINT)]
