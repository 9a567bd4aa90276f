// Filters and sums the events of an HTML export.

import { admits } from "#web/state.js";

/** @type {(events: Api.EventColumns, query: Query) => number[]} The rows that pass the filters. */
export function select({ level, threads, millisecond, thread }, query) {
  const from = level ? 0 : Math.round(Number(query.from ?? 0) * 1000);
  const to = Math.round(Number(query.to ?? Infinity) * 1000);
  const admitted = threads.map((one) => admits(query, one));
  const rows = [];
  for (let row = 0; row < thread.length; row++) {
    if (admitted[thread[row]] && millisecond[row] >= from && millisecond[row] < to) rows.push(row);
  }
  return rows;
}

/**
 * The selected weight by a key of each event's line, heaviest first.
 * @param {Api.EventColumns | undefined} events
 * @param {Query} query
 * @param {(line: Api.BlamedLine) => string | null} keyOf null leaves a line out
 */
export function sumByLine(events, query, keyOf) {
  if (!events) return [];
  const keys = events.lines.map(keyOf);
  /** @type {Map<string, Api.BlamedLine & {key: string, weight: number}>} */
  const sums = new Map();
  for (const row of select(events, query)) {
    const line = events.line[events.stack[row]];
    const key = keys[line];
    if (key === null) continue;
    const sum = sums.get(key) ?? { ...events.lines[line], key, weight: 0 };
    sum.weight += events.weight[row];
    sums.set(key, sum);
  }
  return [...sums.values()].filter(({ weight }) => weight).sort((a, b) => b.weight - a.weight);
}
