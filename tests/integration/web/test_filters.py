"""Each panel follows the range and the filters, or says that it cannot."""

import re
import subprocess
import sys

from playwright.sync_api import expect

from ebpfprof.recording import heap_facts
from ebpfprof.recording.facts import SwitchHistory
from ebpfprof.recording.gc import GcSummary, Generation
from ebpfprof.recording.model import Armed, ModuleKind, Process, Readings
from tests import needs, profiling, synthetic
from tests.integration.web.browser import expect_table, served_and_exported, visit
from tests.synthetic import SECOND, Frame, Sample
from tests.unit.gc import staged
from tests.unit.server.client import serving

MS = 10**6
TABLES = ".memory > .stack"
PARKED_THREADS = """
import threading, time
for _ in range(11):
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
print(flush=True)
time.sleep(1000)
"""


def test_the_gc_headline_is_that_of_the_range(page, tmp_path):
    expected = {
        "": "Paused 4.3% of wall time428 ms in the whole recording",
        "from=2&to=3": "Paused 10.4% of wall time104 ms during 2 s",
        # The pause of 238 ms starts at 7.5 s.
        "from=7.4&to=7.6": "Paused 50.0% of wall time100 ms",
        "from=7.6&to=7.7": "Paused 100.0% of wall time100 ms",
        "from=8&to=9": "No pause",
    }
    with served_and_exported(staged.write(tmp_path / "service.ebpfprof")) as urls:
        for url in urls:
            for state, headline in expected.items():
                visit(page, f"{url}#view=gc&{state}")
                expect(page.locator(".headline")).to_contain_text(headline)
            visit(page, f"{url}#view=gc&from=2&to=3")
            expect(page.locator(".gc .legend")).to_contain_text("Heap, up to 2.15 GB")
            expect_table(page, ["90 ms 86.5% build_tree app.py:9"], ".gc-lines")


def test_the_gc_view_counts_only_the_time_that_it_watched(page, tmp_path):
    """Two threads pause side by side. The probes are armed for a quarter of the first 4 s."""
    samples = [
        Sample(f"main;thread_{tid}", 100 * MS, 1, tid=tid, profile="gc_pause") for tid in (100, 101)
    ]
    minor = Generation("minor", 2, 200 * MS, 100 * MS, [(100 * MS, 2)], [])
    summary = GcSummary(100, 1, "erlang", "BEAM", 4 * SECOND, SECOND, 100 * MS, [minor])
    extra = [summary.record(1, "erlang"), Armed("gc", 1, 0, 4 * SECOND, SECOND)]
    with serving(synthetic.write(tmp_path / "beam", samples, duration=10, extra=extra)) as listener:
        visit(page, f"{listener.url}#view=gc&from=0&to=2&thread=101")
        expect(page.locator(".headline")).to_contain_text("Paused 20.0% of wall time100 ms")
        expect(page.locator(".headline")).to_contain_text("of which 500 ms were watched")
        expect_table(page, ["100 ms 100.0% thread_101"], ".gc-lines")
        visit(page, f"{listener.url}#view=gc&from=5&to=9")
        expect(page.locator(".headline")).to_contain_text("Not observed")


def test_the_memory_view_is_that_of_the_chosen_process(page, tmp_path):
    """Of five processes two allocate, one does not, one has no probes and one has them off."""
    samples = [Sample("main", pid=pid) for pid in range(100, 105)]
    for pid, stack, size in (100, "main;parse;malloc", 3000), (101, "main;render;malloc", 500):
        samples.append(Sample(stack, size, pid=pid, profile="alloc_space"))
        samples.append(Sample(stack, 10, pid=pid, profile="alloc_objects"))
    summary = heap_facts.Summary("glibc", "exact", 0, SECOND, SECOND, 0)
    extra = [summary.record(key) for key in "123"]
    extra.append(SwitchHistory(4, "heap", [(0, True)]).record(4, "heap"))
    path = synthetic.write(tmp_path / "host", samples, extra=extra, profiles=["inuse_space"])
    reasons = {102: "No allocation was seen", 103: "No allocator was probed", 104: "probes are off"}
    with served_and_exported(path) as urls:
        for url in urls:
            visit(page, f"{url}#view=memory&pid=101&table=Callers")
            rows = ["10 10 500 B 500 B 0 0 render malloc", "0 0 0 0 0 0 [other]"]
            expect_table(page, rows, TABLES)
            expect(page.locator(TABLES)).to_contain_text("allocs 10, frees 10, allocated 500 B")
            for pid, reason in reasons.items():
                visit(page, f"{url}#view=memory&pid={pid}")
                expect(page.locator(".empty h2")).to_contain_text(reason)


def test_a_range_in_which_the_heap_was_not_probed_has_no_zeros(page, tmp_path):
    samples = [
        Sample("main;parse;malloc", 3000, 1, profile=f"{n}_space") for n in ("alloc", "inuse")
    ]
    summary = heap_facts.Summary("glibc", "exact", 0, 4 * SECOND, 4 * SECOND, 0)
    extra = [summary.record(1), Armed("heap", 1, 0, 4 * SECOND, 4 * SECOND)]
    with serving(synthetic.write(tmp_path / "heap", samples, duration=10, extra=extra)) as listener:
        visit(page, f"{listener.url}#view=memory&from=5&to=9")
        expect_table(page, ["- 3 KB - - parse"], TABLES)
        expect(page.locator(TABLES)).to_contain_text("In the selection: not observed")
        visit(page, f"{listener.url}#view=memory&from=0&to=8")
        expect(page.locator(TABLES)).to_contain_text("armed for at most 50% of this range")


def test_a_site_leads_to_its_own_function_and_not_to_a_namesake(page, tmp_path):
    """The lighter one is the interpreter's, which the page otherwise folds away."""
    script = Frame("run", "python", ModuleKind.MANAGED, "app.py", 3)
    ours = Frame("resize", "libpython3.11.so", ModuleKind.INTERPRETER, "Objects/list.c", 82)
    theirs = Frame("resize", file="image.c", line=5)
    samples = [
        Sample([script, ours, "malloc"], 1000, profile="alloc_space"),
        Sample([theirs, "malloc"], 3000, profile="alloc_space"),
    ]
    with serving(synthetic.write(tmp_path / "run", samples, profiles=["inuse_space"])) as listener:
        visit(page, f"{listener.url}#view=memory")
        page.locator(TABLES).get_by_role("link", name="resize list.c:82").click()
        expect_table(page, ["0 0.0% 1 KB 25.0% list.c:82"], ".lines")


def test_the_waits_of_threads_follow_the_process_filter(page, tmp_path):
    samples = [Sample("main;nap", pid * MS, pid=pid, profile="offcpu") for pid in (100, 200)]
    with served_and_exported(synthetic.write(tmp_path / "naps", samples)) as urls:
        for url in urls:
            visit(page, f"{url}#view=threads&pid=200")
            expect(page.locator("tbody tr")).to_have_text([re.compile("200 ms")])


def test_an_average_leaves_out_the_time_in_which_the_switch_was_off(page, tmp_path):
    """In a minute, two processes sleep while their switches are on, from 10 s to 30 s in all."""
    on = {100: range(10, 25), 101: range(20, 30)}
    samples = [
        Sample("main;nap", SECOND, at, pid=pid, profile="offcpu") for pid in on for at in on[pid]
    ]
    extra = [
        SwitchHistory(id, "off_cpu", [(s.start * SECOND, True), (s.stop * SECOND, False)]).record(
            id
        )
        for id, s in enumerate(on.values(), 1)
    ]
    path = synthetic.write(tmp_path / "host", samples, command="system", duration=60, extra=extra)
    with served_and_exported(path) as urls:
        for url in urls:
            visit(page, f"{url}#profile=offcpu")
            expect(page.locator(".headline")).to_contain_text("1.25 threads")


def test_an_absent_function_is_not_replaced_by_another(page, server):
    visit(page, f"{server.url}#view=functions&fn=rebuild_index@shop&from=0&to=5")
    expect(page.locator(".empty h2")).to_have_text("rebuild_index is not here")
    expect(page.locator(".sandwich, tr.current")).to_have_count(0)
    page.locator(".chip").click()
    expect(page.locator(".weights")).to_contain_text("Total 200 ms (1.8%)")


def test_processes_have_their_threads_in_the_range_and_a_row_when_idle(page, tmp_path):
    extra = [
        Process(2, 99, "master", 0, 6 * SECOND),
        Readings(SECOND, 2, {"threads": 1}),
        *(Readings(at * SECOND, 1, {"threads": n}) for at, n in ((1, 4), (3, 40), (5, 8))),
    ]
    samples = [Sample("main", SECOND, at) for at in range(10)]
    path = synthetic.write(tmp_path / "pool", samples, extra=extra)
    with served_and_exported(path) as urls:
        for url in urls:
            visit(page, f"{url}#view=processes")
            rows = ["app 100 40 10 s 100.0% 1.00 cores 10", "master 99 1 0 0.0% 0.00 cores 0"]
            expect_table(page, rows)
            visit(page, f"{url}#view=processes&from=7&to=9")
            expect_table(page, ["app 100 8 2 s 100.0% 1.00 cores 2"])
            expect(page.locator("tbody tr")).to_have_count(1)


def test_threads_that_never_run_are_counted(page, tmp_path):
    command = [sys.executable, "-S", "-c", PARKED_THREADS]
    flags = [*profiling.CPU_ONLY, "--no-web", "-d", 2, "-o", tmp_path / "parked"]
    needs.root()
    with profiling.started(command, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        profiling.ebpfprof("attach", *flags, target.pid)
    with serving(tmp_path / "parked") as listener:
        visit(page, f"{listener.url}#view=processes")
        expect(page.locator("tbody td").nth(2)).to_have_text("12")


def test_a_filtered_average_is_of_the_time_in_which_that_process_was_switched_on(page, tmp_path):
    turns = {1: [(0, True)], 2: [(4 * SECOND, True), (6 * SECOND, False)]}
    extra = [SwitchHistory(id, "heap", changes).record(id, "heap") for id, changes in turns.items()]
    samples = [
        Sample("main", 100, at, pid=pid, profile="alloc_space")
        for at in range(10)
        for pid in ((100, 200) if at in (4, 5) else (100,))
    ]
    path = synthetic.write(tmp_path / "store", samples, command="system", extra=extra)
    with served_and_exported(path) as urls:
        for url in urls:
            for chosen, rate in ("", 120), ("pid=200", 100), ("thread=200", 100), ("pid=100", 100):
                visit(page, f"{url}#profile=alloc_space&{chosen}")
                expect(page.locator(".headline")).to_contain_text(f"{rate} B/s")
