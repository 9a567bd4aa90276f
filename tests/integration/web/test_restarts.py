"""A daemon's store: ten seconds at half a core, twenty without the daemon, and ten more."""

import pytest
from playwright.sync_api import expect

from ebpfprof.recording import model
from ebpfprof.recording.gc import GcSummary, Generation, Pause
from tests import synthetic
from tests.integration.web.browser import open_view, point, visit
from tests.synthetic import SECOND, Sample
from tests.unit.server.client import ask, serving
from tests.unit.system.stored_runs import run as run


@pytest.fixture
def store(run, tmp_path):
    for process, start in (1, 0), (2, 30):
        pause = Pause(start * SECOND, SECOND, 0)
        young = Generation("young", 1, SECOND, SECOND, [(SECOND, 1)], [pause])
        summary = GcSummary(100, process, "go", "Go", 10 * SECOND, 10 * SECOND, SECOND, [young])
        extra = [
            summary.record(process, "go"),
            model.Readings((start + 1) * SECOND, process, {"gc_heap_bytes": 9e6 / process}),
            model.Armed("gc", process, start * SECOND, (start + 10) * SECOND, 10 * SECOND),
        ]
        samples = [Sample("main;work", time=start + n / 50) for n in range(500)]
        for profile in "alloc_space", "inuse_space":
            samples.append(Sample("main;keep;malloc", 1000, start + 9.5, profile=profile))
        samples.append(Sample("main", 600 * process, start + 9.5, profile="runqueue"))
        samples.append(Sample("main", 3, start + 9.5, profile="wakeups"))
        run(samples, extra=extra)
    return tmp_path / "store"


def tip_at(page, selector, across):
    page.mouse.move(*point(page, selector, across, 30))
    return page.locator(".tooltip:visible")


def test_the_time_between_runs_is_hatched_and_in_no_average(page, store):
    store.with_suffix(".html").write_bytes(synthetic.export(store, "html"))
    with serving(store) as listener:
        for url in listener.url, store.with_suffix(".html").as_uri():
            visit(page, url)
            expect(page.locator(".headline strong")).to_have_text("0.50 cores")
            expect(tip_at(page, ".timeline canvas", 0.5)).to_contain_text("CPU not recorded")
            expect(tip_at(page, ".timeline canvas", 0.9)).to_contain_text("CPU 0.50 cores")
            open_view(page, "Heat map")
            expect(tip_at(page, ".heat canvas", 0.5)).to_contain_text("not recorded")
            visit(page, f"{url}#from=12&to=20")
            expect(page.locator(".empty")).to_contain_text("CPU: not recorded at this time")
            visit(page, f"{url}#view=threads&from=0&to=20")
            expect(page.locator("main table").first).to_contain_text("0.50 cores")
            visit(page, f"{url}#view=compare&a_from=0&a_to=20&from=30&to=40")
            expect(page.locator(".headline strong")).to_contain_text("0.50 cores → 0.50 cores")
            visit(page, f"{url}#view=compare&a_from=12&a_to=20&from=30&to=40")
            expect(page.locator(".empty")).to_contain_text("“CPU” was not recorded in A")


def test_a_process_has_one_gc_view_for_all_its_runs(page, store):
    with serving(store) as listener:
        visit(page, f"{listener.url}#view=gc")
        expect(page.locator(".headline strong")).to_contain_text("10.0%")
        expect(page.locator(".pauses tbody tr")).to_have_count(2)
        expect(page.locator(".gc .legend")).to_contain_text("Heap, up to 9 MB")
        expect(page.locator(".gc").get_by_text("Go · 100")).to_have_count(0)


def test_a_threads_waits_are_those_of_all_its_runs(store):
    with serving(store) as listener:
        [row] = ask(listener, "/api/thread_times").json["threads"]
    assert (row["wakeups"], row["runqueue_ns"], row["runqueue_mean_ns"]) == (6, 1800, 300)


def test_blocks_that_were_left_do_not_count_as_shrinking(store):
    with serving(store) as listener:
        table = ask(listener, "/api/growth?from=5&to=35").json
    assert table["total"][:2] == [1000, 0]
