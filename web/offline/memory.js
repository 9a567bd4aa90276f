// Answers /api/gc and /api/growth for a range of an HTML export, as output/dashboard/documents/
// would. The cases in tests/vectors/ hold the two equal.

import { select, sumByLine } from "#web/offline/events.js";
import { admits } from "#web/state.js";
import { percent, sum } from "#web/units.js";

const [MOST_PROCESSES, MOST_GC_ROWS, MOST_GROWTH_ROWS] = [6, 10, 500];
const FULL_COVERAGE = 0.98;

/** @type {(range: Api.Range) => number[]} */
const inNanoseconds = ({ from, to }) => [from, to].map((seconds) => Math.round(seconds * 1e9));

/** @type {(first: number, last: number, start: number, end: number) => number} */
const shared = (first, last, start, end) =>
  Math.max(Math.min(last, end) - Math.max(first, start), 0);

/** @type {(intervals: Api.Armed[], start: number, end: number) => number} */
function armedWithin(intervals, start, end) {
  const part = (/** @type {Api.Armed} */ { start_ns, end_ns, armed_ns }) =>
    (armed_ns * shared(start_ns, end_ns, start, end)) / (end_ns - start_ns || 1);
  return sum(intervals.map(part));
}

/** @type {(snapshot: Api.Snapshot, query: Query) => (id: number) => boolean} */
function processFilter({ events, pids }, query) {
  if (!query.thread) return (id) => !query.pid || Number(query.pid) === pids[id];
  const ids = Object.values(events).flatMap(({ threads, process_ids }) =>
    process_ids.filter((_, at) => admits(query, threads[at])),
  );
  return (id) => ids.includes(id);
}

/** @type {(events: Api.EventColumns, history: Api.GcHistory, range: Api.Range) => Api.Paused} */
function pausedIn(events, { process, timed_pauses, overlap, armed }, range) {
  const [start, end] = inNanoseconds(range);
  const rows = select(events, { ...range });
  const own = rows.filter((row) => events.process_ids[events.thread[row]] === process);
  let paused = sum(own.map((row) => events.weight[row]));
  for (const [start_ns, ns] of timed_pauses) {
    const dated = start_ns - (start_ns % 1e6);
    paused +=
      shared(start_ns, start_ns + ns, start, end) - (dated >= start && dated < end ? ns : 0);
  }
  const ns = Math.max(Math.round(paused * overlap), 0);
  return { ns, armed_ns: Math.round(armedWithin(armed, start, end)) };
}

/** @type {(series: Api.HeapSeries, start: number, end: number) => Api.HeapSeries} */
function seriesIn({ times_ns, bytes }, start, end) {
  const before = times_ns.findLastIndex((time) => time <= start);
  const last = times_ns.findLastIndex((time) => time < end) + 1;
  const first = Math.max(before, 0);
  return { times_ns: times_ns.slice(first, last), bytes: bytes.slice(first, last) };
}

/** @type {(events: Api.Snapshot["events"], history: Api.GcHistory, query: Query, range: Api.Range) => Api.GcProcess} */
function historyIn(events, history, query, range) {
  const [start, end] = inNanoseconds(range);
  const { pid, allocation, longest, heap, survival } = history;
  /** @type {(of?: Api.EventColumns) => Api.Triggers} */
  const byLine = (of) => {
    const found = sumByLine(of, { ...query, pid }, ({ file, place }) => `${file ?? ""} ${place}`);
    const lines = found
      .slice(0, MOST_GC_ROWS)
      .map((f) => ({ ...f, survival: survival[f.key] ?? null }));
    return { total: sum(found.map(({ weight }) => weight)), lines };
  };
  const allocated = allocation.total ? events[allocation.profile] : undefined;
  const classes = sumByLine(allocated, { ...query, pid }, (line) => line.class_name)
    .slice(0, MOST_GC_ROWS)
    .map(({ key, weight }) => ({ name: key, weight }));
  const series = Object.entries(heap).map(([name, all]) => [name, seriesIn(all, start, end)]);
  return {
    ...history,
    longest: longest.filter((p) => p.start_ns >= start && p.start_ns < end).slice(0, MOST_GC_ROWS),
    triggers: byLine(events.gc_pause),
    heap: Object.fromEntries(series),
    allocation: { ...allocation, ...byLine(allocated), classes },
  };
}

/** @type {(snapshot: Api.Snapshot, query: Query, range: Api.Range) => Api.Collections | null} */
export function collections(snapshot, query, range) {
  const { summary, events, collections: all } = snapshot;
  if (!all) return null;
  const isChosen = processFilter(snapshot, query);
  const whole = range.from === summary.extract?.from && range.to === summary.extract.to;
  const ranked = all.processes
    .filter(({ process }) => isChosen(process))
    .map((one) => (whole ? one : { ...one, paused: pausedIn(events.gc_pause, one, range) }))
    .sort((a, b) => b.paused.ns - a.paused.ns || b.paused.armed_ns - a.paused.armed_ns);
  const filtered = query.pid || query.thread;
  if (filtered && all.more && !ranked.length) return null; // It may be one that was left out.
  const shown = ranked.slice(0, MOST_PROCESSES);
  const problems = all.problems.filter(([id]) => isChosen(id)).map(([, text]) => text);
  return {
    duration_s: summary.duration_s,
    finished: summary.finished,
    processes: shown.map((history) => historyIn(events, history, query, range)),
    more: ranked.length - shown.length + (filtered ? 0 : all.more),
    problems: [...new Set(problems)].sort(),
  };
}

/** @type {(snapshot: Api.Snapshot, query: Query, range: Api.Range) => Api.Table} */
export function growth(snapshot, query, range) {
  /** @type {Map<string, number[]>} By line: growth, live bytes, calls and allocated bytes. */
  const sums = new Map();
  /** @type {(column: number, profile: string, sign?: number, to?: number) => void} */
  const add = (column, profile, sign = 1, to = Number(query.to ?? Infinity)) => {
    for (const line of sumByLine(snapshot.events[profile], { ...query, to }, (of) => of.place)) {
      const figures = sums.get(line.key) ?? [0, 0, 0, 0];
      figures[column] += sign * line.weight;
      sums.set(line.key, figures);
    }
  };
  add(0, "inuse_space", -1, range.from);
  add(0, "inuse_space");
  add(0, "left_space"); // Blocks that were no longer watched were not freed.
  ["inuse_space", "alloc_objects", "alloc_space"].forEach((profile, at) => add(at + 1, profile));
  const ranked = [...sums].sort(([, a], [, b]) => b[0] - a[0] || b[3] - a[3]);
  const rows = ranked.slice(0, MOST_GROWTH_ROWS).map(([line, figures]) => [...figures, line]);
  const total = [...[0, 1, 2, 3].map((at) => sum(ranked.map(([, row]) => row[at]))), "total"];
  const table = { title: "Selection", columns: snapshot.growth_columns, rows, total, note: "" };

  const [[start, end], isChosen] = [inNanoseconds(range), processFilter(snapshot, query)];
  const probed = Object.entries(snapshot.heap_coverage).filter(([id]) => isChosen(Number(id)));
  const share =
    Math.max(...probed.map(([, armed]) => armedWithin(armed, start, end))) / (end - start);
  if (!probed.length || start === end || share >= FULL_COVERAGE) return table;
  if (share || rows.some((row) => row[3])) {
    const note = `The probes were armed for at most ${percent(share, 1)} of this range.`;
    return { ...table, note };
  }
  return {
    ...table,
    rows: rows.map(([, live, , , line]) => [null, live, null, null, line]),
    total: [null, null, null, null, "total"],
    note: "The probes were not armed in this range.",
  };
}
