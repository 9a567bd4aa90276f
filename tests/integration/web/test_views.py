"""Every view on the shop's known figures, from the server and from an HTML export alike."""

import re

import pytest
from playwright.sync_api import expect

from tests import synthetic
from tests.integration.web.browser import (
    drag_from_darkest_cell,
    drag_timeline,
    expect_table,
    frame_at,
    frame_point,
    open_view,
    settle,
    visit,
)


@pytest.fixture(scope="module", params=["served", "exported"])
def url(request, server, shop, tmp_path_factory):
    if request.param == "served":
        return server.url
    path = tmp_path_factory.mktemp("export") / "shop.html"
    path.write_bytes(synthetic.export(shop, "html"))
    return path.as_uri()


def test_a_finding_leads_to_its_lines_callers_and_callees(page, url):
    visit(page, url)
    expect(page.locator("footer")).to_contain_text("1,120 samples, 3 lost")
    expect(page.locator(".headline")).to_contain_text("1.12 cores")
    expect(page.locator(".headline")).to_contain_text("Kernel 17.8%")
    page.locator("footer").get_by_role("button", name="notice").click()
    expect(page.get_by_role("dialog")).to_contain_text("[truncated]")
    page.keyboard.press("Escape")
    expect(page.locator(".timeline")).to_contain_text("peak 60.8 MB")
    page.locator(".findings a", has_text="parse_request").first.click()
    expect_table(page, ["3 s 26.7% 3 s 26.7% http.c:40", "1 s 8.9% 2 s 17.8% http.c:52"], ".lines")

    page.locator("td a", has_text="memcpy").click()
    expect(page.locator(".sandwich .name").first).to_have_text("memcpy")
    callers = [frame_at(page, across, 1) for across in (0.25, 0.75)]
    assert {(lines[0], lines[-1]) for lines in callers} == {
        ("parse_request", "1 s (8.9%)"),
        ("render_page", "1 s (8.9%)"),
    }


def test_flame_graph(page, url):
    visit(page, f"{url}#view=flame&pid=100&thread=shop")
    assert frame_at(page, 0.25, 4) == [
        "parse_request",
        "Native · shop · http.c",
        "total 5 s (50.0%), self 4 s (40.0%)",
    ]
    assert frame_at(page, 0.9, 6)[:2] == ["tcp_sendmsg", "Kernel"]

    page.get_by_role("searchbox").fill("MEMCPY")
    expect(page.locator(".matched")).to_have_text("20.0% matched, in 1 function")
    page.get_by_role("searchbox").fill("/send/")
    expect(page.locator(".matched")).to_have_text("20.0% matched, in 2 functions")

    page.mouse.click(*frame_point(page, 0.6, 4))
    expect(page.locator(".detail .name")).to_have_text("render_page")
    page.reload()
    settle(page)
    assert frame_at(page, 0.02, 5)[0] == "memcpy"
    assert frame_at(page, 0.98, 4)[0] == "render_page"
    expect(page.get_by_role("searchbox")).to_have_value("/send/")
    page.go_back()
    expect(page.locator(".detail .name")).to_have_text("all")

    page.get_by_label("Interpreter frames").check()
    settle(page)
    assert frame_at(page, 0.1, 4)[0] == "_PyEval_EvalFrameDefault"

    page.get_by_label("Inverted").check()
    settle(page)
    assert frame_at(page, 0.39, 1)[::2] == ["parse_request", "4 s (40.0%)"]
    assert frame_at(page, 0.39, 2)[0] == "serve"


def test_the_timeline_filters_every_view(page, url):
    visit(page, f"{url}#view=functions")
    drag_timeline(page, 0.6, 0.7)
    expect(page.locator(".chip")).to_have_text("6 s \N{EN DASH} 7 s")
    expect_table(page, ["400 ms 30.8% 500 ms 38.5% parse_request shop"])
    page.get_by_role("button", name="Total").first.click()
    expect_table(page, ["0 0.0% 1 s 76.9% main shop"])
    open_view(page, "Processes")
    expect_table(
        page,
        [
            "shop 100 2 sampled 1.2 s 92.3% 1.20 cores 120",
            "redis 200 1 sampled 100 ms 7.7% 0.10 cores 10",
        ],
    )
    open_view(page, "Threads")
    page.get_by_role("link", name="indexer").click()
    expect(page.locator(".detail")).to_contain_text("total 200 ms")
    assert frame_at(page, 0.5, 3)[0] == "rebuild_index"
    drag_timeline(page, 0.1, 0.2)
    page.get_by_role("button", name="Clear the filters").click()
    expect(page.locator(".detail")).to_contain_text("total 11.2 s")


def test_the_heat_map_finds_the_spike(page, url):
    visit(page, f"{url}#view=heatmap")
    drag_from_darkest_cell(page, 10)
    expect(page.locator(".chip")).to_have_text("6.2 s \N{EN DASH} 6.4 s")
    assert frame_at(page, 0.9, 3)[::2] == [
        "rebuild_index",
        "total 200 ms (47.6%), self 200 ms (47.6%)",
    ]


def test_two_ranges_are_compared_per_second(page, url):
    visit(page, f"{url}#view=compare&from=0&to=5&pid=100")
    page.get_by_role("button", name=re.compile("^Make")).click()
    expect(page.locator(".empty")).to_contain_text("Choose the second range")
    drag_timeline(page, 0.62, 0.64)
    assert frame_at(page, 0.9, 3)[::2] == ["rebuild_index", "0.00 cores → 1.00 cores (new)"]
    assert frame_at(page, 0.1, 2)[2].startswith("1.00 cores → 1.00 cores")
    expect(page.locator(".findings a")).to_have_text([re.compile("^rebuild_index new")])


def test_keyboard(page, url):
    visit(page, f"{url}#pid=100&thread=shop")
    page.keyboard.press("2")
    page.locator(".flame[aria-label='Flame graph']:has(+ .detail)").focus()
    for key in [*["ArrowDown"] * 4, "ArrowRight"]:
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_contain_text("render_page: total 3 s")
    page.keyboard.press("Enter")
    expect(page.locator(".detail .name")).to_have_text("render_page")
    page.keyboard.press("Escape")
    expect(page.locator(".detail .name")).to_have_text("all")
    page.keyboard.press("t")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.keyboard.press("/")
    page.keyboard.type("tcp")
    expect(page.locator(".matched")).to_contain_text("20.0%")
    page.locator(".timeline canvas").press("ArrowRight")
    expect(page.locator(".chip").first).to_have_text("0 s \N{EN DASH} 0.5 s")


def test_a_collector_that_is_off_names_its_flag(page, url):
    visit(page, url)
    page.get_by_label("Profile").select_option("offcpu")
    expect(page.locator(".empty")).to_contain_text("--off-cpu")
