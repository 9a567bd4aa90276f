"""A made-up recording of 100,000 distinct stacks over 5,000 functions, 80 s long, is opened in
headless Chromium at 1920 by 1080, drawn without a GPU. Each stack extends a prefix of an earlier
one, and weights follow a power law. Figures are medians.

First paint runs from navigation, in a tab opened a second before, to the frame after the flame
graph is drawn. Each round has a new server that has opened the file, as `serve` has, and answered
nothing. speedscope 1.25, from npm, gets our speedscope export from a static server; its time ends
at the frame after it shows the profile. Zooms and searches run from the input event to the end of
the next rendered frame (the second for speedscope, which draws in an animation frame of its own).
Its zoom is animated, and is not timed.

The last row writes one second of 1,000 events while a client asks for all stacks without pause.
"""

import contextlib
import functools
import http.server
import itertools
import random
import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page

from bench.figures import Figure
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording import model
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.integration.web.browser import chromium
from tests.unit.server.client import ask, serving

TITLE = "Dashboard"

STACKS = 100_000
FUNCTIONS = 5_000
SECONDS = 60
ROUNDS = 5
SPEEDSCOPE = "speedscope@1.25.0"
SEARCHES = ["function_1", "module_3", "function_42", "_7", "function_999", "module", "n_25"]

_AFTER_FRAME = """const afterFrame = () =>
  new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))));"""
_FIRST_PAINT = f"""{_AFTER_FRAME}
window.painted = new Promise((done) => {{
  addEventListener("drawn", () => done(afterFrame()), {{ once: true }});
  const shown = () => / - speedscope$/.test(document.title);
  new MutationObserver(() => shown() && done(afterFrame().then(afterFrame)))
    .observe(document, {{ childList: true, subtree: true }});
}});"""
_REACTION = f"""async ([selector, value, frames]) => {{ {_AFTER_FRAME}
  const element = document.querySelector(selector);
  await afterFrame();
  const [start, url] = [performance.now(), location.href];
  if (typeof value === "string") {{
    element.value = value;
    element.dispatchEvent(new Event("input", {{ bubbles: true }}));
  }} else {{
    const box = element.getBoundingClientRect();
    const [clientX, clientY] = [box.x + value[0] * box.width, box.y + value[1]];
    element.dispatchEvent(new MouseEvent("click", {{ clientX, clientY, bubbles: true }}));
    if (location.href === url) return null;
  }}
  while (--frames) await afterFrame();
  return (await afterFrame()) - start;
}}"""


def _stacks() -> list[tuple[int, ...]]:
    choices = random.Random(1)
    stacks, seen = [tuple(range(1, 16))], set()
    while len(stacks) <= STACKS:
        earlier = choices.choice(stacks)
        kept = earlier[: max(len(earlier) - choices.randint(0, 8), 1)]
        stack = (*kept, *choices.choices(range(1, FUNCTIONS + 1), k=choices.randint(1, 9)))
        if stack not in seen:
            seen.add(stack)
            stacks.append(stack)
    return stacks[1:]


def _events(second: int, keys: np.ndarray) -> Iterator[model.Record]:
    times = second * synthetic.SECOND + np.arange(len(keys)) * (synthetic.SECOND // len(keys))
    weights = (1e6 * (1 + np.random.default_rng(second).pareto(1.2, len(keys)))).astype(np.int64)
    yield model.Events("cpu", times, np.ones(len(keys), np.uint32), keys, weights)
    yield model.Progress((second + 1) * synthetic.SECOND)


def large_run() -> Iterator[model.Record]:
    stacks, ids = _stacks(), np.arange(1, FUNCTIONS + 1, dtype=np.uint32)
    keys = np.arange(100, 100 + STACKS, dtype=np.uint64)
    symbols = [
        [Symbol(f"module_{n % 40}::function_{n}", f"f{n % 400}.cc", n)] for n in ids.tolist()
    ]
    yield model.Run(time.time_ns(), "attach", ["cpu"], {}, {})
    yield model.Process(1, 1, "app", 0)
    yield model.Thread(1, 1, 1, "app")
    yield model.Module(1, model.ModuleKind.NATIVE, "app")
    yield model.Frames(ids, np.ones_like(ids), ids.astype(np.uint64) * 16)
    yield model.Names(1, NameSource.DEBUG_INFO, ids, symbols)
    frames = np.fromiter(itertools.chain.from_iterable(map(reversed, stacks)), np.uint32)
    depths = np.array([len(stack) for stack in stacks], np.uint32)
    yield model.Stacks(keys, np.zeros(STACKS, np.uint8), depths, frames)
    for second in range(SECONDS):
        yield from _events(second, keys[second::SECONDS])


def _record(path: Path) -> float:
    """Write the recording, and give the longest commit under a stream of queries."""
    writer, done, commits = Writer(path), threading.Event(), []
    for record in large_run():
        writer.write(record)
    with serving(path) as listener:

        def query() -> None:
            while not done.is_set():
                assert ask(listener, "/api/stacks").status == 200

        (client := threading.Thread(target=query)).start()
        for second in range(SECONDS, SECONDS + 20):
            time.sleep(0.13)
            records = list(_events(second, np.arange(100, 1100, dtype=np.uint64)))
            start = time.perf_counter()
            for record in records:
                writer.write(record)
            commits.append(time.perf_counter() - start)
        done.set()
        client.join()
    writer.write(model.Progress((SECONDS + 20) * synthetic.SECOND, finished=True))
    writer.close()
    return max(commits) * 1000


@contextlib.contextmanager
def _opened(browser: Browser, url: str) -> Iterator[tuple[Page, float]]:
    with browser.new_page(viewport={"width": 1920, "height": 1080}) as page:
        page.add_init_script(_FIRST_PAINT)
        time.sleep(1)  # Chromium is still starting the tab's processes.
        page.goto(url, wait_until="commit")
        page.wait_for_function("'painted' in window")
        yield page, page.evaluate("window.painted")


def _searches(page: Page, selector: str, frames: int) -> float:
    return statistics.median(page.evaluate(_REACTION, [selector, s, frames]) for s in SEARCHES)


def _zooms(page: Page) -> float:
    """In on frames at several places, and out again."""
    times = []
    for across in (0.1, 0.3, 0.5, 0.7, 0.9):
        times.append(page.evaluate(_REACTION, [".flame canvas", [across, 11.5 * 19], 1]))
        page.evaluate("document.querySelector('.flame').scrollTop = 0")
        times.append(page.evaluate(_REACTION, [".flame canvas", [across, 5], 1]))
    return statistics.median(taken for taken in times if taken)


def _speedscope(browser: Browser, recording: Path, folder: Path) -> tuple[float, float]:
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--silent", SPEEDSCOPE]
    subprocess.run(install, check=True)
    root = folder / "node_modules/speedscope/dist/release"
    (root / "profile.json").write_bytes(synthetic.export(recording, "speedscope"))

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_: object) -> None:
            pass

    handler = functools.partial(Quiet, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/#profileURL=profile.json&view=left-heavy"
        paints = []
        for round_number in range(3):
            with _opened(browser, url) as (page, taken):
                paints.append(taken)
                if not round_number:
                    page.keyboard.press("Control+f")
                    page.wait_for_selector("input:not([type=file])")
                    search = _searches(page, "input:not([type=file])", 2)
        site.shutdown()
    return statistics.median(paints), search


def measure(folder: Path) -> Iterator[Figure]:
    recording = folder / "large.ebpfprof"
    commit = _record(recording)

    def row(what: str, ours: float, target: int, peer: float | None = None) -> Figure:
        beside = f"{peer:,.0f} ms (speedscope)" if peer else ""
        return Figure(what, f"{ours:,.0f} ms", beside, f"{target:,} ms", ours <= target)

    with chromium(shutil.which("chromium")) as browser:
        paints: dict[str, list[float]] = {"overview": [], "flame": []}
        for _, view in itertools.product(range(ROUNDS), paints):
            with (
                serving(Recording.open(recording)) as listener,
                _opened(browser, f"{listener.url}#view={view}") as (page, taken),
            ):
                paints[view].append(taken)
                if view == "flame" and len(paints[view]) == ROUNDS:
                    zoom, search = _zooms(page), _searches(page, "input[type=search]", 1)
        peer_paint, peer_search = _speedscope(browser, recording, folder)
    yield row("First paint, flame graph", statistics.median(paints["flame"]), 1000, peer_paint)
    yield row("First paint, overview", statistics.median(paints["overview"]), 1000)
    yield row("Zoom", zoom, 50)
    yield row("Search", search, 50, peer_search)
    yield Figure("Longest commit of 20 under queries", f"{commit:.0f} ms", "", "", None)
