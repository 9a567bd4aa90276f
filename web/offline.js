// Stands in for the server in an HTML export, from what ebpfprof/dashboard/export.py put there.

import { unpack } from "./packing.js";
import { queryString } from "./server.js";
import { admits } from "./state.js";

/** @import { Query } from "./server.js" */
/** @import { Stacks } from "./tree.js" */

/**
 * @typedef {object} Events
 * @property {boolean} level
 * @property {{pid: number, tid: number, name: string}[]} threads
 * @property {Float64Array} millisecond
 * @property {Int32Array} thread
 * @property {Float64Array} weight
 * @property {Int32Array} samples
 * @property {{stacks: Stacks, node: Int32Array}[]} trees without interpreter frames, then with
 */

/** @type {(events: Events, query: Query) => number[]} */
function select({ level, threads, millisecond, thread }, query) {
  const from = level ? 0 : Math.round(Number(query.from ?? 0) * 1000);
  const to = Math.round(Number(query.to ?? Infinity) * 1000);
  const admitted = threads.map((one) => admits(query, one));
  const rows = [];
  for (let row = 0; row < thread.length; row++) {
    if (admitted[thread[row]] && millisecond[row] >= from && millisecond[row] < to) rows.push(row);
  }
  return rows;
}

/** @type {(events: Events, rows: number[], query: Query, end: number) => Float64Array} */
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

/** @type {Record<string, (events: Events, rows: number[], query: Query, end: number) => any>} */
const SUMMED = {
  stacks(events, rows, query) {
    const { stacks, node } = events.trees[query.interpreter ? events.trees.length - 1 : 0];
    const self = new Float64Array(stacks.parent.length);
    for (const row of rows) self[node[row]] += events.weight[row];
    return { ...stacks, self };
  },

  timeline: (events, rows, query, end) => ({
    start_s: Number(query.from ?? 0),
    bucket_s: Number(query.bucket),
    weights: histogram(events, rows, query, end),
  }),

  diff(events, rows, query, end) {
    const sides = [{ ...query, from: query.a_from, to: query.a_to }, query];
    const [a, b] = sides.map((side) => {
      const own = side === query ? rows : select(events, side);
      return {
        stacks: SUMMED.stacks(events, own, side, end),
        seconds: Number(side.to) - Number(side.from),
        samples: own.reduce((sum, row) => sum + events.samples[row], 0),
      };
    });
    return { a, b, verdict: null };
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

/**
 * @param {string} encoded
 * @returns {Promise<(name: string, query: Query) => Promise<any>>}
 */
export async function openSnapshot(encoded) {
  const binary = atob(encoded);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { answers, events } = unpack(await new Response(stream).arrayBuffer());
  const { extract } = answers["summary?"];

  /** @param {Query} query */
  function baseline({ profile, from, to, pid, thread }) {
    if (profile === extract.profile && !(from || to || pid || thread)) return answers["baseline?"];
    throw new Error(
      `This file holds one comparison, of ${extract.profile} without filters.\n` +
        "For others: ebpfprof serve NEW --baseline OLD",
    );
  }

  return async (name, query) => {
    if (name === "diff" && !query.a_to) return baseline(query);
    if (!(name in SUMMED)) return answers[`${name}?${queryString(query)}`] ?? null;
    const profile = events[query.profile ?? "cpu"];
    return SUMMED[name](profile, select(profile, query), query, extract.to);
  };
}
