// The time of which a daemon's store knows nothing. It is in no average, and is not drawn as zero.

import { themed } from "#web/dom.js";

/** @import { Range } from "#web/state.js" */

const STRIPE = 7;

/** @type {(range: Range, gaps: Range[]) => number} The seconds of a range that are in no gap. */
export function recordedIn({ from, to }, gaps) {
  const missing = gaps.map((gap) => Math.max(Math.min(gap.to, to) - Math.max(gap.from, from), 0));
  const seconds = missing.reduce((left, part) => left - part, to - from);
  return seconds > 1e-9 ? seconds : 0;
}

/** @type {(time: number, gaps: Range[]) => boolean} */
export const inGap = (time, gaps) => gaps.some(({ from, to }) => time >= from && time < to);

/** @type {(pen: CanvasRenderingContext2D) => CanvasPattern | string} A fill for gaps. */
export function hatching(pen) {
  const tile = Object.assign(document.createElement("canvas"), { width: STRIPE, height: STRIPE });
  const brush = /** @type {CanvasRenderingContext2D} */ (tile.getContext("2d"));
  Object.assign(brush, { fillStyle: themed("muted"), globalAlpha: 0.45 });
  for (let at = 0; at < STRIPE; at++) brush.fillRect(at, STRIPE - 1 - at, 1, 1);
  return pen.createPattern(tile, "repeat") ?? themed("line");
}

/** @type {(a: Range[], b: Range[]) => Range[]} The times that are in a gap of both. */
export const sharedGaps = (a, b) =>
  a
    .flatMap((x) => b.map((y) => ({ from: Math.max(x.from, y.from), to: Math.min(x.to, y.to) })))
    .filter(({ from, to }) => from < to);
