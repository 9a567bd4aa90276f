"""Each finding's link opens a page that shows the finding's figure, served and exported.

A new kind of finding fails here until one of `RECORDINGS` has it.
"""

import ast
import contextlib
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import ebpfprof
from ebpfprof.common.snapshots import HeapTotals, Parts, Snapshot
from ebpfprof.output.report import Report
from ebpfprof.recording import heap_facts
from ebpfprof.recording.exits import ProcessExit
from ebpfprof.recording.gc import GcSummary, Generation, Pause
from ebpfprof.recording.memory_facts import LatestSnapshot
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.waits import LongWait, Waits
from tests import synthetic
from tests.contract.interface import RECORDING
from tests.integration.web.browser import settle, visit
from tests.synthetic import SECOND, Frame, Sample
from tests.unit.heap import made_up
from tests.unit.server.client import serving

MS = 10**6
PYTHON = "libpython3.11.so", ModuleKind.INTERPRETER
EVAL = Frame("_PyEval_EvalFrameDefault", *PYTHON)
# What a view says of the one thing that its URL names.
IN_FOCUS = ".headline, .detail, .weights, .memory > :first-child tr.current"
FIGURE = re.compile(r"(?<![\w.])([\d,]+(?:\.(\d+))?) ?(%|[nµm]?s\b|min\b|[KMGT]?B\b)")
UNITS = {
    "%": ("share", 1),
    **{f"{prefix}B": ("bytes", 1000**power) for power, prefix in enumerate(["", *"KMGT"])},
    **{f"{prefix}s": ("time", 1000**power) for power, prefix in enumerate([*"nµm", ""])},
    "min": ("time", 60 * SECOND),
}


def python(function, file="app.py", line=7):
    return Frame(function, "python", ModuleKind.MANAGED, file, line)


BUILD = python("build")


def workers(path):
    """58% of the bytes come from one line of the interpreter, in two processes and by two calls.
    The hottest `load` has a namesake with a larger total."""
    resize = [EVAL, python("load"), Frame("list_resize", *PYTHON, "listobject.c", 82)]
    allocations = [
        ([*resize, "realloc"], 20_000_000),
        ([*resize, "malloc"], 9_000_000),
        ([*resize[2:], "malloc"], 1_000),
        (["main", "parse", "malloc"], 21_000_000),
    ]
    samples = [
        Sample(stack, size, pid=pid, profile="alloc_space")
        for pid in (100, 101)
        for stack, size in allocations
    ]
    samples += [
        Sample([python("load", "cli.py"), python("load"), EVAL], 400 * MS),
        Sample([python("load", "cli.py"), python("save")], 350 * MS),
        Sample([python("load", "cli.py")], 250 * MS),
    ]
    summary = heap_facts.Summary("glibc", "exact", 0, SECOND, SECOND, 0)
    extra = [summary.record(key) for key in "12"]
    return synthetic.write(path, samples, extra=extra, profiles=["inuse_space"])


def waits(path):
    """The dearest function spends its time in the kernel, and the threads wait in every way."""
    flush = Frame("flush", file="log.c", line=9)
    waited = [("offcpu", "fetch", 1, 730), ("lock_wait", "reserve", 2, 410)]
    samples = [
        Sample([flush, "do_syscall_64_[k]", "vfs_write_[k]"], 500 * MS),
        Sample([flush], 130 * MS),
        Sample([flush, "format"], 370 * MS),
        Sample([flush], 154 * SECOND, profile="runqueue"),
        Sample([BUILD, python("[GIL]", None, None)], 840 * MS, tid=102, profile="lock_wait"),
    ]
    for profile, function, at, length in waited:
        stack = [Frame(function, file="shop.c", line=at), "schedule_[k]"]
        samples.append(Sample(stack, 90 * MS, at - 0.5, profile=profile))
        samples.append(Sample(stack, length * MS, at, profile=profile))
        samples.append(Sample(stack, 200 * MS, at, tid=101, profile=profile))
    longest = [
        LongWait(1, profile == "lock_wait", at * SECOND, at * SECOND + length * MS)
        for profile, _, at, length in waited
    ]
    return synthetic.write(path, samples, duration=3, extra=[Waits(1, longest).record(1)])


def collections(path, stack=(BUILD,)):
    """The longest pause is in the process that paused less, and shares its millisecond."""
    lengths = {100: [(0.1, 150 * MS), (0.5, 160 * MS)], 101: [(0.5, 900_000), (0.5009, 238 * MS)]}
    samples, extra = [], []
    for process, (pid, own) in enumerate(lengths.items(), 1):
        samples += [Sample(stack, ns, at, pid=pid, profile="gc_pause") for at, ns in own]
        longest = [Pause(round(at * SECOND), ns, ns) for at, ns in own[::-1]]
        total = sum(pause.ns for pause in longest)
        full = Generation("full", 2, total, total, [(240 * MS, 2)], longest)
        summary = GcSummary(pid, process, "cpython", "CPython", SECOND, SECOND, total, [full])
        extra.append(summary.record(process, "cpython"))
    return synthetic.write(path, samples, extra=extra)


def collections_without_a_trigger(path):
    return collections(path, [EVAL])


def bookshop(path):
    """A real recording of `ebpfprof demo`, which leaks."""
    return RECORDING


def killed(path):
    report = [python("serve"), python("export_report")]
    samples = [Sample(report, 300, 2.5, profile="page_faults"), Sample(report, 10 * MS, 2.5)]
    samples.append(Sample([python("serve")], 100, 2.5, profile="page_faults"))
    ended = ProcessExit(1, "app", 3 * SECOND, None, 9, True, 200_000_000)
    return synthetic.write(path, samples, duration=4, extra=[ended.record(1)])


def wasteful(path):
    """It has lost blocks, and its allocator keeps much that is free."""
    heap = HeapTotals("glibc", False, 9, 7_000_000, 7_000_000, 83_000_000, "Call malloc_trim.")
    parts = Parts(native_live=7_000_000, native_free=83_000_000)
    latest = LatestSnapshot(1, SECOND, Snapshot(90_000_000, parts, [heap], lost_bytes=4_800_000))
    return synthetic.write(path, [Sample(["main"], 10 * MS)], extra=[latest.record(1)])


RECORDINGS = [workers, waits, collections, collections_without_a_trigger, bookshop]
RECORDINGS += [killed, wasteful, made_up.write_snapshots]


def figures(text):
    """Each as its kind, its value, and how far its rounding may have moved it."""
    for digits, decimals, unit in FIGURE.findall(text):
        kind, scale = UNITS[unit]
        yield kind, float(digits.replace(",", "")) * scale, scale / 10 ** len(decimals) / 2


def shows(text, figure):
    kind, value, rounding = figure
    # A whole number on the page stands for three digits, as `2 s` does for 2.00 s.
    return any(
        other_kind == kind and abs(other - value) <= rounding + min(other_rounding, other / 200)
        for other_kind, other, other_rounding in figures(text)
    )


def follow_findings(page, url, findings):
    # Nothing that the reader chose before may change the figure.
    start = f"{url}#interpreter=1&from=0.2&to=0.3&search=x&table=Frees&inverted=1"
    visit(page, start)
    for finding in findings:
        page.get_by_role("link", name=finding.text).click()
        expect(page.locator(".overview")).to_have_count(0)
        settle(page)
        shown = "\n".join(page.locator(f"main :is({IN_FOCUS})").all_inner_texts())
        assert shows(shown, next(figures(finding.text))), (finding.text, shown)
        expect(page.locator("main")).to_contain_text(finding.function or "")
        page.go_back()


def findings_of(path):
    with Recording.open(path) as recording:
        return Report(recording).findings()


@pytest.mark.parametrize("write", RECORDINGS)
def test_each_link_shows_the_findings_figure(page, tmp_path, write):
    path = write(tmp_path / "run.ebpfprof")
    (tmp_path / "run.html").write_bytes(synthetic.export(path, "html"))
    findings = findings_of(path)
    assert findings
    with serving(path) as listener:
        for url in (listener.url, (tmp_path / "run.html").as_uri()):
            follow_findings(page, url, findings)


def test_a_line_counts_once_for_all_processes(tmp_path):
    texts = [finding.text for finding in findings_of(workers(tmp_path / "run.ebpfprof"))]
    assert "58% of the allocated bytes come from list_resize listobject.c:82." in texts


@contextlib.contextmanager
def lines_run():
    lines = set()

    def trace(frame, event, argument):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def test_the_recordings_have_every_kind_of_finding(tmp_path):
    kinds = {
        (str(path), node.lineno)
        for path in Path(ebpfprof.__file__).parent.rglob("*.py")
        if "Finding(" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Finding"
    }
    paths = [write(tmp_path / f"{write.__name__}.ebpfprof") for write in RECORDINGS]
    with lines_run() as lines:
        for path in paths:
            findings_of(path)
    assert kinds and not kinds - lines
