"""From the overview to the line behind the worst pause."""

from playwright.sync_api import expect

from tests import synthetic
from tests.gc import staged
from tests.server.client import serving
from tests.web.browser import expect_table, open_view, settle, visit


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
            expect_table(page, ["238 ms 7.5 s full build_tree app.py:8 ← serve app.py:30"], ".gc")
            page.get_by_role("link", name="build_tree app.py:8").click()
            expect_only_the_worst_pause(page)
