"""The waits of each thread, in the Threads view."""

from playwright.sync_api import expect

from tests.integration.waiting.scenes import attach, built
from tests.integration.web.browser import visit
from tests.unit.server.client import serving


def test_a_thread_that_only_waits_has_a_row(page, build, tmp_path):
    flags = ["--off-cpu", "--heap", "off", "--no-gc", "--hz", "1"]
    profile = attach(tmp_path / "out", built(build), 0.5, "napper deadlocked deadlocked", flags)
    with serving(profile.path) as listener:
        visit(page, f"{listener.url}#view=threads")
        for text in ("napper", "deadlocked", "Wake-ups", "Queue max", "Lock wait"):
            expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("main")).not_to_contain_text("Lock held")
