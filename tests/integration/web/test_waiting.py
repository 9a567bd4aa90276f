"""From the overview to the longest wait."""

from playwright.sync_api import expect

from tests import profiling
from tests.integration.web.browser import settle, visit
from tests.unit.server.client import serving


def test_the_function_of_the_longest_wait_is_one_click_away(page, build, tmp_path):
    """The program uses next to no CPU, so the overview has no graph beside its findings."""
    command = [build("waits.c", "-g", "-pthread"), 0.5, "napper", "idle"]
    flags = [*profiling.CPU_ONLY, "--off-cpu"]
    profile = profiling.run(tmp_path / "waits", command, flags, input="\n")
    longest = profile.report["waiting"]["longest"]
    with serving(profile.path) as listener:
        visit(page, listener.url)
        page.get_by_role("link", name="The longest wait was").click()
        settle(page)
        expect(page.locator(".chip").last).to_have_text(f"thread {longest['tid']}")
        expect(page.locator(".lines .name").first).to_have_text(longest["function"])
