"""Driving the dashboard in Chromium."""

import contextlib
import os
import re

from playwright.sync_api import expect, sync_playwright

from tests import synthetic
from tests.unit.server.client import serving

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
ROW = 19


@contextlib.contextmanager
def chromium(executable, *flags):
    # Playwright would pass on a proxy's address, and nothing here leaves the machine.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable, args=[*FLAGS, *flags], env=environment
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def served_and_exported(path):
    path.with_suffix(".html").write_bytes(synthetic.export(path, "html"))
    with serving(path) as listener:
        yield listener.url, path.with_suffix(".html").as_uri()


def settle(page):
    """Wait until the page has drawn what its URL asks for."""
    page.wait_for_selector("main[aria-busy=false]")


def visit(page, url):
    page.goto("about:blank")
    page.goto(url)
    settle(page)


def leave(page, console):
    """For a test that causes errors. The browser may tell of them at any time until it has left."""
    page.goto("about:blank")
    console.clear()


def point(page, selector, across, down):
    """A share of an element's width, and pixels from its top."""
    box = page.locator(selector).first.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down


def frame_point(page, across, depth):
    return point(page, ".flame canvas", across, (depth + 0.5) * ROW)


def frame_at(page, across, depth):
    """The lines of the tooltip over a frame."""
    page.mouse.move(*frame_point(page, across, depth))
    tooltip = page.locator(".tooltip:visible")
    return tooltip.inner_text().splitlines() if tooltip.count() else []


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()
    settle(page)


def drag_timeline(page, start, end):
    drag(page, *(point(page, ".timeline canvas", across, 30) for across in (start, end)))


def expect_table(page, rows, within="main"):
    """The first rows of a table, each as its cells' text with spaces between."""
    for row, text in enumerate(rows):
        line = page.locator(f"{within} table").first.locator("tbody tr").nth(row)
        pattern = r"\s+".join(map(re.escape, text.split()))
        expect(line).to_have_text(re.compile(rf"^\s*{pattern}\s*$"), use_inner_text=True)


def open_view(page, title):
    page.locator("nav").get_by_text(title).click()
    expect(page.locator("nav [aria-current]")).to_have_text(title)
    settle(page)


def drag_from_darkest_cell(page, cells):
    """Select so many cells of the heat map, from the first of its hottest."""
    across, down, height = page.evaluate(
        """() => {
          const canvas = document.querySelector(".heat canvas");
          const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
          const [axis, cell] = [18, (canvas.height - 18) / 50];
          let best = 0;
          // Inside the axes, and clear of the lost samples in the last row.
          for (let y = axis; y < axis + 49 * cell; y++) for (let x = 60; x < canvas.width; x++) {
            const at = y * canvas.width + x;
            if (data[4 * at + 3] > data[4 * best + 3]) best = at;
          }
          return [(best % canvas.width + 5) / canvas.width, Math.floor(best / canvas.width), cell];
        }"""
    )
    x, y = point(page, ".heat canvas", across, down + height / 2)
    drag(page, (x, y), (x, y + (cells - 1) * height))
