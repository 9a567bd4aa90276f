"""The way from the overview to a leaking line."""

from playwright.sync_api import expect

from tests import synthetic
from tests.contract.interface import RECORDING
from tests.integration.web.browser import (
    expect_table,
    open_view,
    served_and_exported,
    settle,
    visit,
)
from tests.unit.heap import made_up
from tests.unit.server.client import serving


def test_the_leaking_line_is_one_click_from_the_overview(page):
    """It is a real recording of `ebpfprof demo`."""
    with serving(RECORDING) as listener:
        visit(page, listener.url)
        page.locator(".findings .problem a", has_text="check_session bookshop.c:77").click()
        settle(page)
        expect(page.locator(".site .name")).to_have_text("check_session bookshop.c:77")
        page.get_by_role("link", name="Lines and callers").click()
        expect(page.locator(".lines tbody")).to_contain_text("bookshop.c:77")


def test_the_timeline_filters_the_memory_view(page, tmp_path):
    with served_and_exported(made_up.write(tmp_path / "leak.ebpfprof")) as urls:
        for url in urls:
            visit(page, f"{url}#view=memory&from=10&to=20")
            leak = "64 KB 122 KB 1,000 64 KB check_auth svc.c:14"
            expect_table(page, [leak, "0 0 9,000 576 KB parse svc.c:40"], ".memory > .stack")
            page.locator(".memory > .stack").get_by_role("link", name="parse").click()
            expect_table(page, ["0 0.0% 576 KB 90.0% svc.c:40"], within=".lines")


def test_the_memory_view_served_and_exported(page, tmp_path):
    path = made_up.write(tmp_path / "leak.ebpfprof")
    (tmp_path / "leak.html").write_bytes(synthetic.export(path, "html"))
    with serving(path) as listener:
        for url in (listener.url, (tmp_path / "leak.html").as_uri()):
            visit(page, url)
            open_view(page, "Memory")
            rows = ["growing +6.4 KB/s 186 KB check_auth svc.c:14", "churn 0 parse svc.c:40"]
            expect_table(page, rows)
            expect(page.locator(".site")).to_contain_text("malloc ← xmalloc ← check_auth ← main")
            page.get_by_role("link", name="parse svc.c:40").first.click()
            expect(page.locator(".histograms")).to_contain_text("< 4.1 µs")
            page.get_by_role("button", name="Live bytes").click()
            first = "2,900 0 186 KB 0 2,900 186 KB check_auth svc.c:14 malloc"
            expect_table(page, [first], within=".memory > .stack")


def test_the_holders_are_a_tree_and_a_leak_needs_no_line(page, tmp_path):
    path = made_up.write_snapshots(tmp_path / "held.ebpfprof")
    with served_and_exported(path) as urls:
        for url in urls:
            visit(page, url)
            page.locator(".findings .problem a", has_text="held by shop.<b>.pending").click()
            settle(page)
            expect_table(page, ["growing +100 KB/s 2.9 MB Order shop.<b>.pending"])
            expect(page.locator(".holders")).to_contain_text("managed objects")
            field = page.locator(".holder", has_text="shop.<b>.pending")
            expect(field).to_be_hidden()
            page.locator("summary.holder", has_text="shop.<b>").click()
            expect(field).to_be_visible()
            expect(field).to_contain_text("29,000 objects, such as Order")
