"""From the overview to the longest wait, and the waits of each thread."""

from playwright.sync_api import expect

from tests.server.client import serving
from tests.waiting.scenes import attach, built
from tests.web.browser import open_view, settle, visit


def test_the_longest_wait_is_one_click_away(page, build, tmp_path):
    flags = ["--off-cpu", "--heap", "off", "--no-gc"]
    profile = attach(tmp_path / "out", built(build), 0.6, "napper contender contender", flags)
    with serving(profile.path) as listener:
        visit(page, listener.url)
        page.get_by_role("link", name="The longest wait was").click()
        settle(page)
        expect(page.get_by_label("Profile")).to_have_value("offcpu")
        expect(page.locator("main")).to_contain_text("nap_at_length")

        visit(page, f"{listener.url}#profile=offcpu")
        open_view(page, "Threads")
        for text in ("napper", "Wake-ups", "Queue max", "Lock wait"):
            expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("main")).not_to_contain_text("Lock held")
