// ebpfprof/analysis/noise.py, for an HTML export. The reasons are given there.

import { sum } from "#web/units.js";

/** @import { Part } from "#web/offline/sample_pool.js" */

const FALSE_ALARMS = 0.01;
const RUN_TO_RUN = 0.025;
const KERNEL_RUN_TO_RUN = 0.15;
const PHASE_DRIFT = 0.04;
const MEDIAN_OF_SQUARE = 0.455;

/** @param {number} z above 2, where Laplace's continued fraction converges fast */
function normalTail(z) {
  let fraction = z;
  for (let term = 200; term > 0; term--) fraction = z + term / fraction;
  return Math.exp(-(z * z) / 2) / Math.sqrt(2 * Math.PI) / fraction;
}

/** @param {number} comparisons */
export function threshold(comparisons) {
  const chance = FALSE_ALARMS / 2 / Math.max(comparisons, 1);
  let z = 2;
  for (let step = 4; step > 1e-13; step /= 2) if (normalTail(z + step) > chance) z += step;
  return z;
}

/** @type {(seen: number, expected: number) => number} */
const term = (seen, expected) => seen * Math.log(Math.max(seen, 1e-9) / Math.max(expected, 1e-9));

/** @type {(a: number, wholeA: number, b: number, wholeB: number) => number} */
export function evidence(a, wholeA, b, wholeB) {
  const pooled = (a + b) / (wholeA + wholeB);
  const own = term(a, pooled * wholeA) + term(b, pooled * wholeB);
  return (
    2 * (own + term(wholeA - a, (1 - pooled) * wholeA) + term(wholeB - b, (1 - pooled) * wholeB))
  );
}

/** @type {(own: Part[], rest: Part[], gStatistic: number, kernel: boolean) => number} */
export function deviations(own, rest, gStatistic, kernel) {
  const parts = [...own, ...rest];
  if (parts.some((part) => part.weight <= 0)) return Math.sqrt(Math.max(gStatistic, 0));
  const shift = Math.log(((own[1].weight / own[0].weight) * rest[0].weight) / rest[1].weight);
  if (gStatistic <= 0 || shift === 0) return 0;
  const variance = sum(parts.map((part) => part.variance / part.weight ** 2));
  const sampling = Math.max(shift ** 2 / gStatistic, variance);

  const [a, b] = own.map(({ slices, weight }, side) =>
    slices.map((slice, at) => slice / weight - rest[side].slices[at] / rest[side].weight),
  );
  const squares = a.map((share, at) => (b[at] - share) ** 2).sort();
  const median = (squares[(a.length - 1) >> 1] + squares[a.length >> 1]) / 2;
  const unsteady = (median / MEDIAN_OF_SQUARE) * a.length;
  const apart = sum(a.map((share, at) => Math.abs(share + b[at]))) / 4;

  const within = Math.max(sampling, unsteady / 2);
  const between = (kernel ? KERNEL_RUN_TO_RUN : RUN_TO_RUN) ** 2 + (PHASE_DRIFT * apart) ** 2;
  return Math.abs(shift) / Math.sqrt(within + between);
}

/** @type {(parts: Part[], scale: number, drift: number, limit: number) => boolean} */
export function beyondDrift([a, b], scale, drift, limit) {
  const scaled = { weight: b.weight * scale, variance: b.variance * scale ** 2 };
  const [low, high] = a.weight <= scaled.weight ? [a, scaled] : [scaled, a];
  const allowed = 1 + drift;
  const chance = Math.sqrt(high.variance + low.variance * allowed ** 2);
  return high.weight - low.weight * allowed > limit * chance;
}

/** @type {(share: number, samplesA: number, samplesB: number, limit: number) => number | null} */
export function smallestVisible(share, samplesA, samplesB, limit) {
  if (Math.min(samplesA, samplesB) * share < 5) return null;
  const sampling = (1 / samplesA + 1 / samplesB) / (share * (1 - share));
  return Math.expm1(limit * Math.sqrt(sampling + RUN_TO_RUN ** 2));
}
