"""The Compare view has one rule: in its list and its graph, with a server and without."""

import json
import re
import subprocess
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from ebpfprof.recording.model import ModuleKind, Unmeasured, UnwindStatus
from tests import needs, synthetic
from tests.integration.web.browser import ROW, frame_at, visit
from tests.synthetic import Frame, Sample
from tests.unit.analysis.test_diff import HANDLERS, RECURSIVE, SERVICE, moved, record, scaled
from tests.unit.server.client import ask, serving

WRAPPED = moved(SERVICE, "render", "wrapper;render")
SCENES = [
    SERVICE,
    scaled(scaled(SERVICE, 1.5, "parse"), 0.85),
    scaled(scaled(SERVICE, 0.4, "render"), 1.8, "tcp_sendmsg"),
    scaled(SERVICE, 2),
    WRAPPED,
    WRAPPED | {f"main;serve;wrapper;small{n}": 0.2 for n in range(100)},
    SERVICE | {"main;serve;audit;copy": 15, "main;asm_common_interrupt_[k]": 9},
    moved(SERVICE, "parse", "parse.isra.0"),
    HANDLERS,
    moved(HANDLERS, "serve;", "serve;wrapper;"),
    RECURSIVE,
    moved(RECURSIVE, "walk;walk", "walk;wrapper;walk"),
    {},
]
PAIRS = [*((0, n) for n in range(1, 8)), (4, 0), (3, 1), (2, 6), (8, 9), (10, 11), (12, 0), (0, 8)]
ASK_EXPORT = """
import { readFileSync } from "node:fs";
import { openSnapshot } from "#web/offline/index.js";
const [snapshot, queries] = JSON.parse(readFileSync(0, "utf8"));
const ask = await openSnapshot(snapshot);
const answers = await Promise.all(queries.map((query) => ask("diff", query)));
console.log(JSON.stringify(answers.map(({ verdict, remarks }) => ({ verdict, remarks }))));
"""


def scene_samples(second, costs, chance):
    """With uneven weights, two threads, some truncated and lost samples, and blocks that stay."""
    yield Sample(Unmeasured.LOST, time=second)
    for stack, cost in costs.items():
        frames = [
            Frame(name, "python", ModuleKind.MANAGED, "/app/views.py", 7)
            if name == "render"
            else name
            for name in stack.split(";")
        ]
        for _ in range(chance.poisson(cost * 30)):
            at = {"time": second + chance.random(), "tid": 100 + int(chance.integers(2))}
            ending = UnwindStatus.TOO_DEEP if chance.random() < 0.03 else UnwindStatus.COMPLETE
            yield Sample(frames, int(chance.integers(9000, 11000)), ending=ending, **at)
            if chance.random() < 0.2:
                size = int(chance.integers(-50, 100))
                yield Sample(frames, size, profile="inuse_space", **at)


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


def test_an_export_gives_the_servers_verdicts(tmp_path):
    chance = np.random.default_rng(1)
    samples = [s for n, costs in enumerate(SCENES) for s in scene_samples(n, costs, chance)]
    path = synthetic.write(tmp_path / "r", sorted(samples, key=lambda sample: sample.time))
    queries = [
        {"a_from": a, "a_to": a + 1, "from": b + late, "to": b + 1, **filters}
        for a, b in PAIRS
        for late, filters in [(0, {}), (0.625, {"thread": "101"}), (0, {"profile": "inuse_space"})]
    ]
    snapshot = re.search(rb'id="snapshot">([^<]*)', synthetic.export(path, "html"))[1].decode()
    node = [needs.tool("node"), "--input-type=module", "--eval", ASK_EXPORT]
    asked = json.dumps([snapshot, queries]).encode()
    exported = json.loads(subprocess.check_output(node, input=asked, cwd=needs.REPOSITORY))
    with serving(path) as listener:
        served = [ask(listener, f"/api/diff?{urlencode(query)}").json for query in queries]
    for query, ours, theirs in zip(queries, exported, served, strict=True):
        expected = {key: theirs["verdict"][key] for key in ours["verdict"]}
        assert ours == approximately({"verdict": expected, "remarks": theirs["remarks"]}), query
    findings = [found for answer in served for found in answer["verdict"]["findings"]]
    assert len(findings) > 30 and any(found["without"] for found in findings)


def colour_of(page, name, depth):
    """Red, blue or grey: how the first frame of that name in a row is painted."""
    across = next(x / 40 for x in range(1, 40) if frame_at(page, x / 40, depth)[:1] == [name])
    red, _, blue, _ = page.locator(".flame canvas").evaluate(
        """(canvas, [across, y]) =>
          [...canvas.getContext("2d").getImageData(across * canvas.width, y, 1, 1).data]""",
        [across, depth * ROW + 1],
    )
    return "red" if red > blue + 50 else "blue" if blue > red + 50 else "grey"


def test_the_graph_paints_what_the_list_says(page, tmp_path):
    """On a faster machine `parse` costs as much as before, and all else costs less."""
    old = record(tmp_path / "old", SERVICE, 1)
    new = record(tmp_path / "new", scaled(scaled(SERVICE, 1.2, "parse"), 1 / 1.2), 2)
    with serving(new, baseline=old) as listener:
        visit(page, listener.url)
        expect(page.locator(".findings a")).to_have_text([re.compile("^parse .* against the rest")])
        expect(page.locator(".findings .problem")).to_have_count(1)
        assert [colour_of(page, name, 4) for name in ("parse", "render")] == ["red", "grey"]


def test_a_baseline_without_the_profile_makes_nothing_new(page, tmp_path):
    old = synthetic.write(tmp_path / "old", [("main",)] * 100)
    new = synthetic.write(tmp_path / "new", [Sample("main;grow", profile="alloc_space")] * 100)
    with serving(new, baseline=old) as listener:
        assert ask(listener, "/api/diff?profile=alloc_space").json["verdict"]["findings"] == []
        visit(page, f"{listener.url}#profile=alloc_space")
        expect(page.locator(".empty")).to_contain_text("“Allocated bytes” was not recorded in A")


@pytest.mark.parametrize("state", ["a_ops=10&b_ops=5", "a_from=0&a_to=2&from=2&to=4"])
def test_the_export_holds_the_comparison_that_is_on_screen(page, tmp_path, state):
    def write(name, spike_from):
        stacks = [(t, s) for t in range(400) for s in ["a", "b", *["spike"] * (t >= spike_from)]]
        return synthetic.write(tmp_path / name, [Sample(s, time=t / 100) for t, s in stacks])

    with serving(write("new", 200), baseline=write("old", 400)) as listener:
        visit(page, f"{listener.url}#view=compare&{state}")
        expect(page.locator(".findings a").first).to_contain_text("spike new")
        on_screen = page.locator(".findings li, .headline").all_inner_texts()
        page.get_by_text("Export", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="This dashboard (HTML)").click()
        download.value.save_as(tmp_path / "saved.html")
    visit(page, (tmp_path / "saved.html").as_uri())
    assert page.locator(".findings li, .headline").all_inner_texts() == on_screen
