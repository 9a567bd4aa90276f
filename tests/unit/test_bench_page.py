"""One benchmark's run must leave the rest of the page as it was."""

from bench.__main__ import PAGE, benchmarks
from bench.figures import Figure
from bench.page import Page, row


def test_the_published_page_survives_being_rewritten():
    text = PAGE.read_text()
    assert Page.parse(text).text(benchmarks()) == text


def test_a_run_replaces_its_own_rows_alone():
    before = Page.parse(PAGE.read_text())
    page = Page.parse(PAGE.read_text())
    page.rows["heap"] = [row("heap", Figure("A call", "2 µs", "3 µs", "1 µs", False))]
    after = Page.parse(page.text(benchmarks()))
    assert after.rows.pop("heap") == ["| [heap](#heap) | A call | 2 µs | 3 µs | 1 µs | **no** |"]
    del before.rows["heap"]
    assert after == before
