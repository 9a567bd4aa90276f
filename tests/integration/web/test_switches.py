"""Switching a daemon's probes from the Processes view."""

from playwright.sync_api import expect

from tests.integration.web.browser import leave, visit
from tests.unit.system.host import Cgroup, ask, build_tenants, daemon


def test_a_switch_shows_when_it_was_turned(page, console, tmp_path):
    with Cgroup() as cgroup, daemon(tmp_path / "out", cgroup, "--hz", "199") as profile:
        tenant = cgroup.start(build_tenants(tmp_path) / "plain", 20, 20, under="shop.service")
        visit(page, f"{profile.url}#view=processes")
        switch = page.get_by_role("switch", name=f"gc probes of process {tenant.pid}")
        expect(switch).to_have_text("on")
        expect(page.locator("main")).to_contain_text("shop.service")
        switch.click()
        expect(switch).to_contain_text("off at")

        page.keyboard.press("p")
        expect(page.locator(".status")).to_have_text("Paused")
        switch.click()
        expect(switch).to_contain_text("on at")
        ask(f"{profile.url}api/switch", {"pid": tenant.pid, "collector": "gc", "on": False})
        expect(switch).not_to_be_checked()
        assert console == []
    expect(page.locator(".status")).to_have_text("Ended while paused")
    expect(switch).to_be_disabled()
    leave(page, console)
