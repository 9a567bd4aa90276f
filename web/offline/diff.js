// Answers /api/diff for two ranges of an HTML export, as output/dashboard/comparison.py would.

import { recordedIn } from "#web/gaps.js";
import { Tree } from "#web/tree.js";
import { count, sum } from "#web/units.js";
import { SamplePool, SLICES } from "#web/offline/sample_pool.js";
import { Search } from "#web/offline/search.js";

/** @import { Row } from "#web/offline/sample_pool.js" */

/** @typedef {Api.Range & {rows: number[]}} Selected */

/** @type {(events: Api.EventColumns, selected: Selected, nodeOf: (stack: number) => number) => Row[]} */
function summedRows({ level, millisecond, stack, weight, samples }, { from, to, rows }, nodeOf) {
  const start = Math.round(from * 1000);
  const step = Math.floor((Math.round(to * 1e9) / 1e6 - start) / SLICES);
  /** @type {Map<number, Row>} */
  const sums = new Map();
  for (const row of rows) {
    const tenth = step ? Math.floor((millisecond[row] - start) / step) : SLICES;
    const slice = level ? 0 : Math.min(tenth, SLICES - 1);
    const key = stack[row] * SLICES + slice;
    const summed = sums.get(key) ?? { node: nodeOf(stack[row]), slice, weight: 0, count: 0 };
    summed.weight += weight[row];
    summed.count += samples[row];
    sums.set(key, summed);
  }
  const positive = [...sums.values()].filter((row) => row.weight > 0);
  if (!level) return positive;
  const changes = rows.filter((row) => millisecond[row] >= start && samples[row]);
  const moved = sum(changes.map((row) => Math.abs(weight[row])));
  const usual = Math.max(Math.floor(moved / (sum(changes.map((row) => samples[row])) || 1)), 1);
  return positive.map((row) => {
    return { ...row, count: Math.min(Math.floor(row.weight / usual) + 1, row.count) };
  });
}

/** @type {(verdict: Api.Comparison) => Generator<string>} `remarks` of ebpfprof/output/report/comparison.py. */
function* remarksOn({ rest_change, rest_changed, sensitivity, findings }) {
  const size = Math.abs(rest_change ?? 0);
  const digits = size < 0.0995 ? (100 * size).toFixed(1) : count(100 * size);
  const together = `moved together by ${(rest_change ?? 0) < 0 ? "-" : "+"}${digits}%,`;
  if (rest_change !== null && rest_changed) {
    yield (
      `Costs ${together} more than a machine's drift explains:` +
      " check that A and B had the same load and as much of the CPU, or give --ops."
    );
  } else if (size >= 0.05) {
    yield (
      `The ${findings.length ? "rest" : "whole"} ${together}` +
      " which chance, or a machine's speed or load, can explain."
    );
  }
  yield sensitivity === null
    ? "There are too few samples to see any but the grossest change."
    : "A function with a tenth of the total must grow by about" +
      ` ${(100 * sensitivity).toFixed(0)}% to show; more samples show less.`;
}

/** @type {(events: Api.EventColumns, detail: Api.EventTree, ranges: Selected[]) => Api.Diff} */
export function compareRanges(events, { stacks, node, matched }, ranges) {
  const label = stacks.label.map((own) => matched.label[own]);
  const shape = { ...stacks, labels: matched.labels, label };
  const [a, b] = ranges.map(({ from, to, rows }) => {
    const self = new Float64Array(label.length);
    for (const row of rows) self[node[events.stack[row]]] += events.weight[row];
    const seconds = recordedIn({ from, to }, events.gaps);
    const samples = sum(rows.map((row) => events.samples[row]));
    return { stacks: { ...shape, self }, from, to, seconds, samples, file: "", ops: null };
  });
  const tree = new Tree(shape);
  const nodeOf = (/** @type {number} */ stack) => tree.place[node[stack]];
  const isInterrupt = (/** @type {string} */ name) =>
    events.interrupt_entries.some((entry) => name.startsWith(entry));
  const pools = ranges.map((r) => new SamplePool(tree, summedRows(events, r, nodeOf), isInterrupt));
  const found = new Search(pools, events.level ? null : [a.seconds, b.seconds]).run();
  const { profile, unit, level, caveats } = events;
  const verdict = {
    ...found,
    profile,
    unit,
    per: level ? null : "second",
    caveats,
    counted: false,
  };
  return { a, b, verdict, remarks: [...remarksOn(verdict)] };
}
