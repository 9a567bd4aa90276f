// Threads, and processes as their sums. Choosing one filters every view.

import { div, h, notices, span } from "#web/dom.js";
import { prepareCanvas, themed } from "#web/palette.js";
import { nothingSelected } from "#web/empty.js";
import { admits } from "#web/state.js";
import { Table, link, numberColumn, weightColumn } from "#web/table.js";
import { switchColumns } from "#web/switches.js";
import { count, largest, period, quantity, rate, roundStep, sum } from "#web/units.js";

/**
 * @typedef {Api.ThreadWeight & RowSums} Row
 *
 * @typedef {object} RowSums
 * @property {Set<number>} tids those that have weight
 * @property {number} [threads] the most that a process was seen to have at once
 * @property {Float64Array | null} trace known for the heaviest threads alone
 */

const BUCKETS = 120;
const NO_WAITS = "An export has the threads' waits only for the whole recording.";

/** @type {(context: Context) => Promise<Row[]>} */
async function threadRows(context) {
  const bucket = roundStep(Math.max((context.range.to - context.range.from) / BUCKETS, 0.05));
  const query = { ...context.filters, ...context.range, bucket };
  const { threads, buckets = 0, activity } = await context.get("threads", query);
  const rows = threads.map((thread, at) => {
    const trace = activity?.subarray(at * buckets, (at + 1) * buckets);
    return { ...thread, tids: new Set([thread.tid]), trace: trace?.length ? trace : null };
  });
  return [...summed(rows, threadKey).values()];
}

/** @type {(context: Context) => Promise<Api.ProcessLife[]>} An export has one list, for all filters. */
async function lives(context) {
  const { range, scope } = context;
  const selected = await context.get("processes", { ...scope, most: 1 });
  const all = (selected ?? (await context.get("processes")))?.processes ?? [];
  const running = all.filter((life) => life.from < range.to && life.to > range.from);
  return running.filter((life) => !scope.pid || String(life.pid) === scope.pid);
}

/** @type {(life: Api.ProcessLife, range: Api.Range) => number} The first count also covers earlier times. */
function mostThreads({ times_s, threads }, { from, to }) {
  const holds = (/** @type {number} */ at) =>
    (!at || times_s[at] < to) && (times_s[at + 1] ?? Infinity) > from;
  return threads.reduce((most, number, at) => (holds(at) ? Math.max(most, number) : most), 0);
}

/** @type {(context: Context) => Promise<Row[]>} An idle process has no sample to give it a row. */
async function processRows(context) {
  const [threads, known] = await Promise.all([threadRows(context), lives(context)]);
  const keyOf = (/** @type {Row | Api.ProcessLife} */ row) => `${row.pid} ${row.process}`;
  const rows = summed(threads, keyOf);
  for (const life of known) {
    const key = keyOf(life);
    if (!rows.has(key) && !context.filters.thread) {
      const { pid, process, labels } = life;
      rows.set(key, { pid, process, labels, tid: pid, name: process, ...weightless() });
    }
    const row = rows.get(key);
    if (row) row.threads = Math.max(row.threads ?? 0, mostThreads(life, context.range));
  }
  return [...rows.values()];
}

/** @type {() => Pick<Row, "weight" | "samples" | "tids" | "trace">} */
const weightless = () => ({ weight: 0, samples: 0, tids: new Set(), trace: null });

/** @type {(rows: Row[], keyOf: (row: Row) => string) => Map<string, Row>} */
function summed(rows, keyOf) {
  /** @type {Map<string, Row>} */
  const totals = new Map();
  for (const row of rows) {
    const [total, { trace }] = [totals.get(keyOf(row)), row];
    if (total) {
      total.weight += row.weight;
      total.samples += row.samples;
      total.tids.add(row.tid);
      total.trace = trace && total.trace && total.trace.map((weight, at) => weight + trace[at]);
    } else totals.set(keyOf(row), row);
  }
  return totals;
}

/** @type {(trace: Float64Array, peak: number) => HTMLElement} */
function sparkline(trace, peak) {
  const canvas = h("canvas");
  const [step, height] = [4, 20];
  const ctx = prepareCanvas(canvas, trace.length * step, height);
  canvas.style.width = "100%";
  ctx.fillStyle = themed("track-cpu");
  trace.forEach((weight, at) => {
    const bar = weight > 0 ? Math.max((weight / peak) * height, 1) : 0;
    ctx.fillRect(at * step, height - bar, step, bar);
  });
  return canvas;
}

/**
 * @typedef {object} Listing
 * @property {Row[]} rows
 * @property {Column<Row>[]} naming the first columns
 * @property {Column<Row>[]} more the ones before the last
 * @property {boolean} [lacksWaits]
 */

/** @type {(stateName: string, list: (context: Context) => Promise<Listing>) => Panel} */
function panel(stateName, list) {
  const table = new Table(stateName, "-Total");
  const caveat = notices([NO_WAITS]);
  return {
    element: div("card stack", caveat, table.element),
    async load(context) {
      const { rows, naming, more, lacksWaits } = await list(context);
      return () => {
        if (!rows.length) return nothingSelected(context);
        caveat.hidden = !lacksWaits;
        const { profile, range, seconds } = context;
        const whole = sum(rows.map((row) => row.weight));
        const peak = largest(Float64Array.from(rows, ({ trace }) => (trace ? largest(trace) : 0)));
        // Every process is sampled, but its other probes may have been off.
        const known = (/** @type {Row} */ row) => row.weight || profile.name === "cpu";
        /** @type {(row: Row) => string} */
        const average = (row) =>
          profile.level || !known(row) ? "" : rate(row.weight / seconds, profile);
        /** @type {Column<Row>} */
        const total = weightColumn("Total", (row) => row.weight, whole || 1, profile.unit);
        const activity = (/** @type {Row} */ { trace }) => trace && sparkline(trace, peak);
        /** @type {Column<Row>[]} */
        const columns = [
          ...naming,
          { ...total, cell: (row) => (known(row) ? total.cell?.(row) : "") },
          { title: "Average", style: "number", value: (row) => row.weight, cell: average },
          ...(profile.level ? [] : [SAMPLES]),
          ...more,
          { title: period(range), style: "trace", cell: activity },
        ];
        table.show(columns, rows);
      };
    },
  };
}

/** @type {Column<Row>} */
const PID = { title: "PID", style: "number", value: (row) => row.pid };

/** @type {Column<Row>} Not for a level profile, whose events the recording merges. */
const SAMPLES = numberColumn("Samples", (row) => row.samples, count);

/** @type {[Exclude<keyof Api.ThreadWaits, "process" | "name">, string][]} */
const TIME_TITLES = [
  ["offcpu_ns", "Blocked"],
  ["wakeups", "Wake-ups"],
  ["runqueue_mean_ns", "Queue mean"],
  ["runqueue_max_ns", "Queue max"],
  ["lock_wait_ns", "Lock wait"],
  ["lock_held_ns", "Lock held"],
  ["allocator_ns", "Allocator"],
];

/** @type {(row: Row | Api.ThreadWaits) => string} A thread is recorded anew after each exec. */
const threadKey = (row) => JSON.stringify([row.pid, row.process, row.tid, row.name]);

/** @type {(context: Context) => Promise<Api.ThreadWaitTable | null>} */
async function threadTimes(context) {
  const { filters, selection, scope } = context;
  const selected = await context.get("thread_times", scope);
  if (selected || selection) return selected;
  // An export has one answer, for all threads.
  const all = await context.get("thread_times");
  return all && { ...all, threads: all.threads.filter((row) => admits(filters, row)) };
}

/** @type {(answer: Api.ThreadWaitTable) => Column<Row>[]} */
function timeColumns(answer) {
  const known = new Map(answer.threads.map((row) => [threadKey(row), row]));
  return TIME_TITLES.filter(([key]) => answer.columns.includes(key)).map(([key, title]) => {
    const unit = key.endsWith("_ns") ? "nanoseconds" : "count";
    /** @type {(row: Row) => number} */
    const value = (row) => known.get(threadKey(row))?.[key] ?? -1;
    return numberColumn(title, value, (figure) => (figure < 0 ? "-" : quantity(figure, unit)));
  });
}

/** @type {Column<Row>[]} */
const THREAD_COLUMNS = [
  {
    title: "Thread",
    style: "name",
    value: (row) => row.name,
    cell: (row) => link(row.name || "(unnamed)", { view: "flame", thread: row.tid, zoom: [] }),
  },
  { title: "TID", style: "number", value: (row) => row.tid },
  { title: "Process", style: "text", value: (row) => row.process },
  PID,
];

export const threadsPanel = panel("thread_sort", async (context) => {
  const [sampled, times] = await Promise.all([threadRows(context), threadTimes(context)]);
  const listed = new Set(sampled.map(threadKey));
  // A stuck thread has no CPU sample to give it a row.
  const waiters = (times?.threads ?? [])
    .filter((row) => (row.offcpu_ns || row.lock_wait_ns) && !listed.has(threadKey(row)))
    .map((row) => ({ ...row, labels: {}, ...weightless() }));
  const waits = context.summary.profiles.some((p) => p.name === "lock_wait" && p.collected);
  const [rows, more] = [[...sampled, ...waiters], times ? timeColumns(times) : []];
  return { rows, naming: THREAD_COLUMNS, more, lacksWaits: waits && !times };
});

/** @type {(rows: Row[]) => Column<Row>[]} A cgroup, a unit, a container: whatever was recorded. */
const labelColumns = (rows) =>
  [...new Set(rows.flatMap((row) => Object.keys(row.labels)))].map((title) => {
    return { title, style: "text", value: (row) => row.labels[title] ?? "" };
  });

/** @param {Row} row of a process, which may have ended before its threads were counted */
function threadCount({ threads, tids }) {
  const sampled = `${count(tids.size)} sampled`;
  if (!threads) return span("muted", sampled);
  return h("span", { title: `The most at once; ${sampled} in this profile` }, count(threads));
}

/** @type {(rows: Row[]) => Column<Row>[]} */
const processColumns = (rows) => [
  {
    title: "Process",
    style: "name",
    value: (row) => row.process,
    cell: (row) => link(row.process || "(unnamed)", { view: "flame", pid: row.pid, zoom: [] }),
  },
  PID,
  { title: "Threads", style: "number", value: (r) => r.threads ?? r.tids.size, cell: threadCount },
  ...labelColumns(rows),
];

export const processesPanel = panel("process_sort", async (context) => {
  const [rows, more] = await Promise.all([processRows(context), switchColumns(context)]);
  return { rows, naming: processColumns(rows), more };
});
