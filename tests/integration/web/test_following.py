"""A page that follows a recording which the test writes, a second at a time."""

import contextlib

import msgspec
import pytest
from playwright.sync_api import expect

from ebpfprof.recording.model import Progress, Run
from ebpfprof.recording.writer import Writer
from ebpfprof.server import live_pages
from ebpfprof.server.http import HttpServer
from ebpfprof.server.settings import WebSettings, bind
from ebpfprof.server.state import ServerState
from tests import synthetic
from tests.integration.web.browser import expect_table, leave, open_view, visit
from tests.synthetic import SECOND, Sample
from tests.unit.server.client import serving
from tests.unit.system.host import wait_for

SECONDS = 20


@pytest.fixture(autouse=True)
def patient_server(monkeypatch):
    """However slow the browser is, only its word lets the server go."""
    monkeypatch.setattr(live_pages, "_SILENCE_S", 120)
    monkeypatch.setattr(live_pages, "_LONGEST_WAIT_S", 120)


class LiveRun:
    """Half a core in `early` for 5 s, and then a whole one in `late`."""

    def __init__(
        self, path, listen="127.0.0.1:0", later_by=0, baseline=None, switch=None, **options
    ):
        samples = [
            Sample("main;early", SECOND // 2, at + 0.5)
            if at < 5
            else Sample("main;late", SECOND, at + 0.5)
            for at in range(SECONDS)
        ]
        self._records, self._later_by = synthetic.records(samples, **options), later_by
        self._writer = Writer(path)
        self.advance(5)
        listener = bind(WebSettings(listen))
        self.url, self.port = listener.url, listener.port
        self.server = HttpServer(ServerState(listener, path, baseline, switch), 0)
        self.server.start()
        self._stopped = False

    def advance(self, seconds):
        for record in self._records:
            if isinstance(record, Run):
                started = record.started_unix_ns + self._later_by
                record = msgspec.structs.replace(record, started_unix_ns=started)
            self._writer.write(record)
            if isinstance(record, Progress) and record.time_ns >= seconds * SECOND:
                return

    def stop(self):
        """As a run does, straight after its last commit."""
        if not self._stopped:
            self._stopped = True
            self.server.stop()

    def close(self):
        self.stop()
        self._writer.close()


@contextlib.contextmanager
def following(page, console, path, state="", **options):
    with contextlib.closing(LiveRun(path, **options)) as run:
        with page.expect_response("**/api/progress*"):
            visit(page, f"{run.url}#{state}")
        yield run
        leave(page, console)


def pause(page):
    page.keyboard.press("p")
    expect(page.locator(".status")).to_have_text("Paused")


def test_a_paused_page_keeps_its_moment_in_every_view(page, console, tmp_path):
    with following(page, console, tmp_path / "live", "view=threads") as run:
        pause(page)
        run.advance(15)
        open_view(page, "Overview")
        expect(page.locator(".headline")).to_contain_text("0.50 cores")
        expect(page.locator("footer")).to_contain_text("Recording up to 5 s")
        expect(page.locator("main")).to_contain_text("Findings in the recording up to 5 s")
        page.locator(".findings a", has_text="100% of the CPU time is in early").click()
        expect_table(page, ["2.5 s 100.0% 2.5 s 100.0% early app"])
        expect(page.locator(".status")).to_have_text("Paused")
        assert console == []


@pytest.mark.parametrize("view", ["overview", "compare"])
def test_the_export_of_a_paused_page_ends_at_its_moment(page, console, tmp_path, view):
    old = synthetic.write(tmp_path / "old", [Sample("main;early", SECOND, at) for at in range(5)])
    with following(page, console, tmp_path / "live", f"view={view}", baseline=old) as run:
        pause(page)
        expect(page.locator(".headline")).to_contain_text("0.50 cores")
        on_screen = page.locator(".headline").all_inner_texts()
        run.advance(15)
        page.get_by_text("Export", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="This dashboard (HTML)").click()
        download.value.save_as(tmp_path / "saved.html")
    visit(page, f"{(tmp_path / 'saved.html').as_uri()}#view={view}")
    assert page.locator(".headline").all_inner_texts() == on_screen
    open_view(page, "Overview")
    expect(page.locator("main")).to_contain_text("Findings in the recording up to 5 s")
    expect(page.locator(".findings").first).to_contain_text("100% of the CPU time is in early")


def test_a_failed_request_does_not_end_a_process(page, console, tmp_path):
    with contextlib.closing(
        LiveRun(tmp_path / "live", command="system", switch=pytest.fail)
    ) as run:
        visit(page, f"{run.url}#view=processes")
        switch = page.get_by_role("switch").first
        expect(switch).to_have_text("off")
        page.route("**/api/switches*", lambda route: route.abort())
        try:
            expect(switch).to_be_disabled()
            assert switch.inner_text() == "off"
        finally:
            page.unroute("**/api/switches*")
        expect(switch).to_be_enabled()
        leave(page, console)


def test_a_live_page_gets_the_last_update(page, console, tmp_path):
    with following(page, console, tmp_path / "live") as run:
        run.advance(SECONDS)
        run.stop()
        expect(page.locator(".status")).to_have_text("Ended")
        expect(page.locator(".headline")).to_contain_text("17.5 s in all")
        expect(page.locator("footer")).to_contain_text("Whole recording")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_paused_page_hears_of_the_end_and_shows_it_when_asked(page, console, tmp_path):
    with following(page, console, tmp_path / "live") as run:
        pause(page)
        run.advance(SECONDS)
        run.stop()
        expect(page.locator(".status")).to_have_text("Ended while paused")
        expect(page.locator(".headline")).to_contain_text("2.5 s in all")
        page.locator(".status").click()
        expect(page.locator(".headline")).to_contain_text("17.5 s in all")
        expect(page.locator(".status")).to_have_text("Ended")


def test_a_closed_page_is_not_waited_for(page, console, tmp_path):
    with following(page, console, tmp_path / "live") as run:
        assert run.server.state.live_pages
        page.goto("about:blank")
        wait_for(lambda: not run.server.state.live_pages)


def test_a_run_that_was_cut_off_is_not_called_whole(page, console, tmp_path):
    with following(page, console, tmp_path / "live") as run:
        export = tmp_path / "live.html"
        export.write_bytes(synthetic.export(tmp_path / "live", "html"))
        run.stop()
        expect(page.locator(".status")).to_have_text("Disconnected")
        expect(page.get_by_role("alert")).to_contain_text("ebpfprof serve")
        expect(page.locator("footer")).to_contain_text("Recording up to 5 s")
        visit(page, export.as_uri())
        expect(page.locator("footer")).to_contain_text("Recording up to 5 s")
        expect(page.locator(".headline")).to_contain_text("0.50 cores")
        expect(page.locator(".status")).to_be_hidden()


def test_the_next_run_on_the_same_port_is_not_mixed_with_the_last(page, console, tmp_path):
    with following(page, console, tmp_path / "first", "view=threads") as first:
        first.advance(SECONDS)
        first.stop()
        expect(page.locator(".status")).to_have_text("Ended")
        second = LiveRun(tmp_path / "second", f"127.0.0.1:{first.port}", later_by=60 * SECOND)
        with contextlib.closing(second):
            page.keyboard.press("1")
            expect(page.locator(".headline")).to_contain_text("0.50 cores")
            expect(page.locator("h1")).to_have_text("second")


def test_serve_offers_no_switches(page, tmp_path):
    path = tmp_path / "store"
    synthetic.write(path, [Sample("main")], command="system", finished=False)
    with serving(path) as listener:
        visit(page, f"{listener.url}#view=processes")
        expect(page.get_by_role("link", name="app")).to_be_visible()
        expect(page.get_by_role("switch")).to_have_count(0)
        page.goto("about:blank")
