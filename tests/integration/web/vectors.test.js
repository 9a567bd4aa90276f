// The JavaScript half of the shared cases in tests/vectors/. test_vectors.py runs it, with HTML
// exports of the cases' samples in the folder $EXPORTS.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { textOf } from "#web/comparison.js";
import * as noise from "#web/offline/noise.js";
import { rootFrame } from "#web/frames.js";
import { recordedIn } from "#web/gaps.js";
import { openSnapshot } from "#web/offline/index.js";
import { Tree, isCode } from "#web/tree.js";
import { counted, percent, place, quantity, sum } from "#web/units.js";

const read = (path) => readFileSync(new URL(path, import.meta.url), "utf8");
const load = (name) => JSON.parse(read(`../../vectors/${name}.json`));
const [UNITS, FRAMES, NOISE, QUERIES, DIFF] = ["units", "frames", "noise", "queries", "diff"].map(
  load,
);

const openExport = (name) =>
  openSnapshot(read(`${process.env.EXPORTS}/${name}.html`).match(/id="snapshot">([^<]*)/)[1]);

function assertClose(actual, expected) {
  if (typeof expected === "number" && typeof actual === "number") {
    assert.ok(
      Math.abs(actual - expected) <= 1e-6 * Math.abs(expected) + 1e-12,
      `${actual} is not ${expected}`,
    );
  } else if (expected && typeof expected === "object") {
    assert.equal(actual.length, expected.length);
    for (const key of Object.keys(expected)) assertClose(actual[key], expected[key]);
  } else assert.equal(actual, expected);
}

const part = ({ slices, variance }) => {
  return { slices: Float64Array.from(slices), weight: sum(slices), variance };
};

function folded(frame, path = []) {
  const own = frame.self ? [[path.join(";"), frame.self]] : [];
  return own.concat(
    ...frame.children().map((child) => folded(child, [...path, textOf(child.func)])),
  );
}

test("numbers", () => {
  for (const c of UNITS.quantity) assert.equal(quantity(c.value, c.unit), c.page ?? c.text);
  for (const c of UNITS.percent) assert.equal(percent(c.share, 1), c.page ?? c.text);
  for (const c of UNITS.counted) assert.equal(counted(c.count, c.noun), c.text);
});

test("frame kinds", () => {
  const themes = read("../../../web/theme.css");
  for (const { kind, text, is_code, hues } of FRAMES) {
    assert.deepEqual([textOf({ name: "f", kind }), isCode({ kind })], [text, is_code]);
    const found = [...themes.matchAll(new RegExp(`--${kind}: (\\d+) `, "g"))];
    assert.equal(found.length, hues ? 2 : 0, kind);
    for (const [, hue] of found) assert.ok(hue >= hues[0] && hue <= hues[1], kind);
  }
});

test("significance", () => {
  for (const c of NOISE.threshold) assertClose(noise.threshold(...c.arguments), c.result);
  for (const c of NOISE.evidence) assertClose(noise.evidence(...c.arguments), c.result);
  for (const c of NOISE.smallest_visible)
    assertClose(noise.smallestVisible(...c.arguments), c.result);
  for (const { own, rest, evidence, kernel, result } of NOISE.deviations) {
    assertClose(noise.deviations(own.map(part), rest.map(part), evidence, kernel), result);
  }
  for (const c of NOISE.beyond_drift) {
    assert.equal(noise.beyondDrift(c.sides.map(part), ...c.arguments), c.result);
  }
});

for (const { name, query, stacks, functions, timeline, threads } of QUERIES.cases) {
  test(`filters and trees: ${name}`, async () => {
    const ask = await openExport("queries");
    const tree = new Tree(await ask("stacks", query));
    assert.deepEqual(Object.fromEntries(folded(rootFrame(tree, false))), stacks);
    const costs = tree.costs().map((func) => [func.name, [func.self, func.total]]);
    assert.deepEqual(Object.fromEntries(costs), functions);
    const bucketed = { ...query, bucket: QUERIES.bucket };
    assert.deepEqual([...(await ask("timeline", bucketed)).weights], timeline);
    const totals = (await ask("threads", bucketed)).threads.map(({ tid, weight }) => [tid, weight]);
    assert.deepEqual(totals, threads);
  });
}

for (const { name, query, verdict, remarks } of DIFF.cases) {
  test(`the diff search: ${name}`, async () => {
    assertClose(await (await openExport("diff"))("diff", query), { verdict, remarks });
  });
}

test("locations and gaps", () => {
  const range = ([from, to]) => ({ from, to });
  for (const c of load("locations")) assert.equal(place(c), c.text);
  for (const c of load("gaps"))
    assert.equal(recordedIn(range(c.range), c.gaps.map(range)), c.seconds);
});

for (const { name, recording, document, query, answer } of load("ranges")) {
  test(`collections and growth: ${name}`, async () => {
    assertClose(await (await openExport(recording))(document, query), answer);
  });
}
