// Answers the API's queries in an HTML export, from the data of output/dashboard/export.py.

import { compareRanges } from "#web/offline/diff.js";
import { select } from "#web/offline/events.js";
import { collections, growth } from "#web/offline/memory.js";
import { sharedGaps } from "#web/gaps.js";
import { unpack } from "#web/packing.js";
import { admits, queryString } from "#web/state.js";

/** @type {(events: Api.EventColumns, query: Query) => Api.EventTree} */
const detailOf = ({ trees }, query) => trees[query.interpreter ? trees.length - 1 : 0];

/** @type {(events: Api.EventColumns, query: Query) => Api.Range[]} The gaps of the selected processes. */
function gapsOf({ threads, gaps, gaps_by_pid }, query) {
  if (!query.pid && !query.thread) return gaps;
  const pids = new Set(threads.filter((one) => admits(query, one)).map((one) => one.pid));
  return pids.size ? [...pids].map((pid) => gaps_by_pid[pid] ?? gaps).reduce(sharedGaps) : gaps;
}

/** @type {(events: Api.EventColumns, rows: number[], query: Query, end: number) => Float64Array} */
function histogram(events, rows, query, end) {
  const [start, stop, bucket] = [query.from ?? 0, query.to ?? end, query.bucket].map((seconds) =>
    Math.round(Number(seconds) * 1000),
  );
  const weights = new Float64Array(Math.max(Math.ceil((stop - start) / bucket), 0));
  for (const row of rows) {
    const at = Math.floor(Math.max(events.millisecond[row] - start, 0) / bucket);
    weights[Math.min(at, weights.length - 1)] += events.weight[row];
  }
  if (events.level) for (let at = 1; at < weights.length; at++) weights[at] += weights[at - 1];
  return weights;
}

/** @type {Record<string, (events: Api.EventColumns, rows: number[], query: Query, end: number) => any>} */
const SUMMED = {
  stacks(events, rows, query) {
    const { stacks, node } = detailOf(events, query);
    const self = new Float64Array(stacks.parent.length);
    for (const row of rows) self[node[events.stack[row]]] += events.weight[row];
    return { ...stacks, self };
  },

  timeline: (events, rows, query, end) => ({
    start_s: Number(query.from ?? 0),
    bucket_s: Number(query.bucket),
    weights: histogram(events, rows, query, end),
  }),

  diff(events, _, query) {
    const ranges = [{ ...query, from: query.a_from, to: query.a_to }, query].map((side) => {
      return { from: Number(side.from), to: Number(side.to), rows: select(events, side) };
    });
    const gaps = gapsOf(events, query);
    return compareRanges({ ...events, gaps }, detailOf(events, query), ranges);
  },

  threads(events, rows, query, end) {
    const totals = events.threads.map((thread) => {
      return { ...thread, weight: 0, samples: 0, rows: /** @type {number[]} */ ([]) };
    });
    for (const row of rows) {
      const total = totals[events.thread[row]];
      total.weight += events.weight[row];
      total.samples += events.samples[row];
      total.rows.push(row);
    }
    const threads = totals.filter((total) => total.weight).sort((a, b) => b.weight - a.weight);
    if (!query.bucket) return { threads };
    const traces = threads.map((total) => histogram(events, total.rows, query, end));
    const activity = Float64Array.from(traces.flatMap((trace) => [...trace]));
    return { threads, buckets: traces[0]?.length ?? 1, activity };
  },
};

/** @type {(encoded: string) => Promise<Ask>} */
export async function openSnapshot(encoded) {
  const binary = atob(encoded);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  /** @type {Api.Snapshot & {summary: {extract: Api.Extract}}} */
  const snapshot = unpack(await new Response(stream).arrayBuffer());
  const { summary, answers, events } = snapshot;
  const { extract } = summary;

  /** @param {Query} query */
  function baseline({ profile, from, to, pid, thread }) {
    if (profile === extract.profile && !(from || to || pid || thread)) return snapshot.baseline;
    throw new Error(
      `This file holds one comparison, of ${extract.profile} without filters.\n` +
        "For others: ebpfprof serve NEW --baseline OLD",
    );
  }

  return async (name, query = {}) => {
    const range = { from: Number(query.from ?? extract.from), to: Number(query.to ?? extract.to) };
    if (name === "summary") return summary;
    if (name === "gc") return collections(snapshot, query, range);
    if (name === "growth") return growth(snapshot, query, range);
    if (name === "diff" && !query.a_to) return baseline(query);
    if (name === "gaps") {
      return Object.fromEntries(Object.keys(events).map((of) => [of, gapsOf(events[of], query)]));
    }
    if (!(name in SUMMED)) return answers[`${name}?${queryString(query)}`] ?? null;
    const profile = events[query.profile ?? "cpu"];
    return SUMMED[name](profile, select(profile, query), query, extract.to);
  };
}
