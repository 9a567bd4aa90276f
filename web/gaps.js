// Gaps: ranges of time that were not recorded. Averages exclude them, and charts hatch them.

/** @type {(range: Api.Range, gaps: Api.Range[]) => number} The seconds of a range that are in no gap. */
export function recordedIn({ from, to }, gaps) {
  const missing = gaps.map((gap) => Math.max(Math.min(gap.to, to) - Math.max(gap.from, from), 0));
  const seconds = missing.reduce((left, part) => left - part, to - from);
  return seconds > 1e-9 ? seconds : 0;
}

/** @type {(time: number, gaps: Api.Range[]) => boolean} */
export const inGap = (time, gaps) => gaps.some(({ from, to }) => time >= from && time < to);

/** @type {(a: Api.Range[], b: Api.Range[]) => Api.Range[]} The times that are in a gap of both. */
export const sharedGaps = (a, b) =>
  a
    .flatMap((x) => b.map((y) => ({ from: Math.max(x.from, y.from), to: Math.min(x.to, y.to) })))
    .filter(({ from, to }) => from < to);
