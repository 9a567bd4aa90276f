"""The dashboard on recordings that are odd, hostile, or of other profiles."""

import base64
import gzip

from playwright.sync_api import expect

from ebpfprof.recording.facts import Notice
from tests import synthetic
from tests.integration.web.browser import drag_timeline, expect_table, frame_at, open_view, visit
from tests.synthetic import HOSTILE_NAMES, SECOND, Frame, Sample
from tests.unit.gc import staged
from tests.unit.heap import made_up
from tests.unit.server.client import serving

BUSY = [Sample("main", time=second) for second in range(10)]


def every_view(page):
    for title in page.locator("nav a").all_inner_texts():
        open_view(page, title)
        expect(page.get_by_role("alert")).to_be_hidden()
        yield title


def test_hostile_names_stay_text(page, tmp_path):
    names = [*HOSTILE_NAMES, "<img src=x onerror=window.owned=1>", "__proto__", "$column"]
    samples = [
        Sample([Frame(name, name, file=name, line=1)], process=name, thread=name, pid=pid)
        for pid, name in enumerate(names, 1)
    ]
    notice = Notice(names[-3]).record("n")
    path = synthetic.write(tmp_path / "<b>.ebpfprof", samples, extra=[notice])
    (tmp_path / "r.html").write_bytes(synthetic.export(path, "html"))
    with serving(path) as listener:
        for url in (listener.url, (tmp_path / "r.html").as_uri()):
            visit(page, url)
            expect(page.locator(".findings .notice", has_text=names[-3])).to_be_visible()
            for title in every_view(page):
                if title in ("Overview", "Functions", "Threads", "Processes"):
                    text = page.locator("main").text_content()
                    assert all(name in text for name in (HOSTILE_NAMES[4], *names[-3:])), title
                    assert "\\u202eright" in text
                if title == "Flame graph":
                    assert frame_at(page, 0.25, 2)[0] == HOSTILE_NAMES[4]
                assert page.locator("body :is(img, b, script)").count() == 0
            assert page.evaluate("window.owned") is None


def test_an_empty_recording(page, tmp_path):
    with serving(synthetic.write(tmp_path / "r", [])) as listener:
        visit(page, f"{listener.url}#from=x&to=-1&zoom=gone&view=none&sort=none")
        for _ in every_view(page):
            expect(page.locator(".empty")).to_be_visible()


def test_recursion_counts_once_and_deep_stacks_scroll(page, tmp_path):
    stack = ["main", *["even", "odd"] * 500, "bottom"]
    with serving(synthetic.write(tmp_path / "r", [(stack, SECOND), ("main", SECOND)])) as listener:
        visit(page, f"{listener.url}#view=functions&search=odd")
        expect_table(page, ["0 0.0% 1 s 50.0% odd app"])
        visit(page, f"{listener.url}#view=flame&search=bottom")
        seen = {name for row in range(20, 28) for name in frame_at(page, 0.1, row)[:1]}
        assert "bottom" in seen


def test_a_level_is_shown_as_of_the_end_of_the_range(page, tmp_path):
    samples = [
        Sample("main;cache", 5000, 0.5, profile="inuse_space"),
        Sample("main;burst", 9000, 1.5, profile="inuse_space"),
        Sample("main;collect", 40_000_000, 2.0, profile="gc_pause"),
        Sample("main;burst", -9000, 3.5, profile="inuse_space"),
    ]
    path = synthetic.write(tmp_path / "r", samples)
    (tmp_path / "r.html").write_bytes(synthetic.export(path, "html", profile="inuse_space"))
    with serving(path) as listener:
        for url in (f"{listener.url}#profile=inuse_space", f"{(tmp_path / 'r.html').as_uri()}#"):
            visit(page, f"{url}&from=2&to=3")
            expect(page.locator(".timeline")).to_contain_text("Live bytespeak 14 KB")
            expect(page.locator(".timeline")).to_contain_text("GC pauses")
            expect(page.locator(".headline strong")).to_have_text("14 KB")
            page.locator(".chip").click()
            expect(page.locator(".headline strong")).to_have_text("5 KB")


def test_two_builds_are_compared(page, tmp_path):
    def build(name, hash_ticks):
        stacks = [["main", Frame("parse", name)]] * 5
        stacks += [["main", Frame("hash" if name == "old" else "hash.isra.0", name)]] * hash_ticks
        samples = [
            Sample(stack, time=tick / 20, process=name) for tick in range(200) for stack in stacks
        ]
        return synthetic.write(tmp_path / name, samples)

    old, new, report = build("old", 1), build("new", 2), tmp_path / "diff.html"
    with serving(new, baseline=old) as listener:
        visit(page, listener.url)
        expect(page.locator(".findings li").first).to_contain_text("hash +100%")
        assert frame_at(page, 0.1, 3)[::2] == ["hash", "0.20 cores → 0.40 cores (+100%)"]

        assert synthetic.ebpfprof("diff", old, new, "--ops", 200, 200, "-o", report)[0] == 0
        for url in (f"{listener.url}#a_ops=200&b_ops=200", report.as_uri()):
            visit(page, url)
            expect(page.locator(".findings li").first).to_contain_text("hash +100%")
            assert frame_at(page, 0.1, 3)[::2] == ["hash", "10 ms → 20 ms (+100%)"]
    drag_timeline(page, 0.2, 0.4)
    expect(page.get_by_role("alert")).to_contain_text("This file holds one comparison")


def test_a_filtered_export_holds_nothing_else(page, shop, tmp_path):
    html = synthetic.export(shop, "html", pids=(200,), start_ns=2 * SECOND, end_ns=6 * SECOND)
    (tmp_path / "r.html").write_bytes(html)
    requests = []
    page.on("request", note := lambda request: requests.append(request.url))
    visit(page, (tmp_path / "r.html").as_uri())
    page.remove_listener("request", note)
    assert requests == [(tmp_path / "r.html").as_uri()]
    expect_table(page, ["400 ms 100.0% 400 ms 100.0% dictFind redis"])
    expect(page.locator(".headline strong")).to_have_text("0.10 cores")
    data = gzip.decompress(base64.b64decode(page.locator("#snapshot").text_content()))
    assert b"dictFind" in data
    assert b"parse_request" not in data


def test_an_export_of_a_range_has_that_ranges_pauses_and_growth(page, tmp_path):
    part = {"start_ns": 2 * SECOND, "end_ns": 3 * SECOND}
    for view, write in ("gc", staged.write), ("memory", made_up.write):
        html = synthetic.export(write(tmp_path / view), "html", **part)
        (tmp_path / f"{view}.html").write_bytes(html)
    visit(page, f"{(tmp_path / 'gc.html').as_uri()}#view=gc")
    expect(page.locator(".headline")).to_contain_text("Paused 10.4% of wall time104 ms during 2 s")
    expect(page.locator(".pauses")).not_to_contain_text("app.py:8")
    visit(page, f"{(tmp_path / 'memory.html').as_uri()}#view=memory")
    expect_table(page, ["6.4 KB 12.8 KB 100 6.4 KB check_auth svc.c:14"], ".memory > .stack")
    expect(page.locator(".memory .note")).to_contain_text("Every call was counted.")
    expect(page.locator(".site")).to_contain_text("no leak verdicts")


def test_an_export_says_that_waits_do_not_follow_a_dragged_range(page, tmp_path):
    path, caveat = synthetic.write(tmp_path / "r", BUSY, profiles=["lock_wait"]), "only for the"
    (tmp_path / "r.html").write_bytes(synthetic.export(path, "html"))
    with serving(path) as listener:
        for url, says_so in (listener.url, False), ((tmp_path / "r.html").as_uri(), True):
            visit(page, f"{url}#view=threads")
            expect(page.get_by_text(caveat)).to_be_hidden()
            drag_timeline(page, 0.2, 0.6)
            expect(page.locator(".chip")).to_be_visible()
            expect(page.get_by_text(caveat)).to_be_visible(visible=says_so)


def test_export_menu_downloads_the_selection(page, server):
    visit(page, f"{server.url}#thread=indexer")
    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Folded stacks").click()
    assert download.value.path().read_text() == "shop;start_thread;rebuild_index 200000000\n"
