"""From the overview to the line behind the worst pause."""

from playwright.sync_api import expect

from tests import synthetic
from tests.conftest import PROGRAMS
from tests.integration.gc.observing import observe
from tests.integration.runtimes.interpreters import python
from tests.integration.web.browser import expect_table, open_view, settle, visit
from tests.unit.gc import staged
from tests.unit.server.client import serving


def expect_only_the_worst_pause(page):
    settle(page)
    lines = page.locator(".lines")
    expect(lines).to_contain_text("app.py:8")
    expect(lines).to_contain_text("238 ms")
    expect(lines).not_to_contain_text("app.py:9")


def test_the_line_behind_the_worst_pause_is_one_or_two_clicks_away(page, tmp_path):
    path = staged.write(tmp_path / "service.ebpfprof")
    (tmp_path / "service.html").write_bytes(synthetic.export(path, "html"))
    with serving(path) as listener:
        for url in (listener.url, (tmp_path / "service.html").as_uri()):
            visit(page, url)
            page.get_by_role("link", name="The longest GC pause").click()
            expect_only_the_worst_pause(page)

            visit(page, url)
            open_view(page, "GC")
            expect(page.locator(".gc .legend")).to_contain_text("Heap, up to 6.44 GB")
            expect_table(
                page, ["238 ms 7.5 s full build_tree app.py:8 ← serve app.py:30"], ".pauses"
            )
            page.locator(".pauses").get_by_role("link", name="build_tree app.py:8").click()
            expect_only_the_worst_pause(page)


def test_the_line_behind_a_real_pause_is_one_click_away(page, tmp_path):
    observed = observe(tmp_path, [python(11), "-S", PROGRAMS / "gc_service.py"], input="\n")
    worst = max(observed.report["gc"], key=lambda generation: generation["max_pause_ns"])
    with serving(observed.path) as listener:
        visit(page, listener.url)
        page.get_by_role("link", name="The longest GC pause").click()
        settle(page)
        trigger = worst["longest_trigger"]
        expect(page.locator(".lines .name").first).to_have_text(trigger["function"])
        expect(page.locator(".lines tbody")).to_contain_text(f".py:{trigger['line']}")


def test_the_timeline_filters_the_gc_view(page, tmp_path):
    with serving(staged.write(tmp_path / "service.ebpfprof")) as listener:
        visit(page, f"{listener.url}#view=gc&from=2&to=3")
        expect_table(page, ["90 ms 2.5 s full build_tree app.py:9 ← serve app.py:30"], ".pauses")
        by_line = ["90 ms 86.5% build_tree app.py:9", "14 ms 13.5% parse app.py:20"]
        expect_table(page, by_line, ".gc-lines")
