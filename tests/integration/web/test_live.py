"""The dashboard of a real program, while it runs."""

import re
import signal

from playwright.sync_api import expect

from tests import profiling
from tests.integration.web.browser import (
    ROW,
    drag_from_darkest_cell,
    frame_at,
    frame_point,
    leave,
    open_view,
    visit,
)
from tests.unit.server.client import serving


def test_a_running_function_shows_and_the_zoom_outlasts_updates(page, console, build, tmp_path):
    flags = (*profiling.CPU_ONLY, "--listen", "127.0.0.1:0")
    with (
        profiling.started([build("web_kitchen.c", "-g")]) as target,
        profiling.attached(tmp_path / "live", str(target.pid), flags=flags) as profile,
    ):
        url = re.search(r"http://[\d.:]+/", profile.banner)[0]
        visit(page, f"{url}#view=flame&search=/^(knead_dough|bake_bread)$/")
        expect(page.locator(".status")).to_have_text("Live")
        expect(page.locator(".matched")).to_have_text(re.compile(r"(9\d|100)\.\d% .* 1 function"))
        # The names of libc's frames may come a moment later, and would end the zoom's path.
        expect(page.locator("footer")).to_contain_text(re.compile(r"\d{3} samples"))
        depths = range(int(page.locator(".flame canvas").bounding_box()["height"] // ROW))
        stack = [name for depth in depths for name in frame_at(page, 0.5, depth)[:1]]
        kitchen = stack.index("kitchen")
        assert stack[kitchen - 1 : kitchen + 2] == ["main", "kitchen", "knead_dough"]

        page.mouse.click(*frame_point(page, 0.5, kitchen))
        target.send_signal(signal.SIGUSR1)
        expect(page.locator(".matched")).to_contain_text("2 functions")
        expect(page.locator(".detail .name")).to_have_text("kitchen")
        assert console == []

    expect(page.locator(".status")).to_have_text("Ended")
    samples = profile.report["cpu"]["samples"]
    expect(page.locator("footer")).to_contain_text(f"Whole recording{samples:,} samples")
    expect(page.locator(".detail .name")).to_have_text("kitchen")
    leave(page, console)


def test_the_stack_of_a_spike_is_two_clicks_away(page, build, tmp_path):
    flags = [*profiling.CPU_ONLY, "--hz", "999"]
    profile = profiling.run(tmp_path / "spike", [build("spike.c")], flags)
    with serving(profile.path) as listener:
        visit(page, listener.url)
        open_view(page, "Heat map")
        drag_from_darkest_cell(page, 2)
        expect(page.locator(".chip")).to_be_visible()
        stack = [name for depth in range(8) for name in frame_at(page, 0.5, depth)[:1]]
    assert stack[stack.index("main") + 1] == "rebuild_index"
