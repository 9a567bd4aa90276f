"""A recording of a Python service's collections, made without the profiler."""

from ebpfprof.recording.gc import GcSummary, Generation, Pause
from ebpfprof.recording.model import ModuleKind, Readings
from tests import synthetic
from tests.synthetic import SECOND, Frame, Sample

MS = 10**6


def _frame(function, line):
    return Frame(function, "[anon]", ModuleKind.MANAGED, "/srv/app.py", line)


def write(path, allocation=None):
    """100 young pauses of 1 ms in `parse`, and two full ones, the worse at line 8."""
    main = _frame("serve", 30)
    young = [Pause((20 + 70 * number) * MS, MS, MS) for number in range(100)]
    full = [Pause(7500 * MS, 238 * MS, 238 * MS), Pause(2500 * MS, 90 * MS, 90 * MS)]
    frames = [_frame("parse", 20)] * 100 + [_frame("build_tree", 8), _frame("build_tree", 9)]
    samples = [Sample([main], time=second) for second in range(10)] + [
        Sample([main, frame], pause.ns, (pause.start_ns + 1) / SECOND, profile="gc_pause")
        for frame, pause in zip(frames, young + full, strict=True)
    ]
    if allocation:
        kind = Frame("new cell", "[classes]", ModuleKind.MANAGED)
        samples.append(Sample([main, kind], 70_000, profile="managed_objects"))
    generations = [
        Generation("young", 100, 100 * MS, 100 * MS, [(MS, 100)], young[:10]),
        Generation("full", 2, 328 * MS, 328 * MS, [(91_200_000, 1), (240 * MS, 1)], full),
    ]
    summary = GcSummary(
        *(100, 1, "cpython", "CPython 3.11", 10 * SECOND, 10 * SECOND, 428 * MS, generations),
        heap_bytes=6 << 30,
        allocated_objects=70_000,
        allocation=allocation,
    )
    extra = [
        summary.record(1, "cpython"),
        *(Readings(at * SECOND, 1, {"gc_heap_bytes": float(at << 30)}) for at in range(1, 7)),
    ]
    return synthetic.write(path, samples, duration=10, extra=extra)
