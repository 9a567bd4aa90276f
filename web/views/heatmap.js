// A column for each second and a cell for each 20 ms of it, to show spikes that averages hide.

import { div, emptyState, fill, h, hideTooltip, showIn, showTooltip, span } from "#web/dom.js";
import { inGap } from "#web/gaps.js";
import { hatching, prepareCanvas, themed } from "#web/palette.js";
import { choose, rangeChanges } from "#web/state.js";
import { clock, intensity, largest, period, roundStep } from "#web/units.js";
import { flamePanel } from "#web/views/flame.js";

const ROWS = 50;
const WIDEST_CELL = 192;
const MOST_SECONDS = 300;
const [LEFT, TOP] = [52, 18];
// A map of no more seconds than this stands beside its flame graph, and not above it.
const NARROW_SECONDS = 75;

/**
 * The seconds to draw: all of the timeline's, or else a page around the selection or at the end.
 * @type {(context: Context) => Api.Range}
 */
function page({ window, selection }) {
  let from = Math.floor(window.from);
  if (window.to - from > MOST_SECONDS) {
    const half = MOST_SECONDS / 2;
    const latest = Math.ceil(window.to - MOST_SECONDS);
    const near = selection ? Math.floor(selection.from / half - 0.5) * half : latest;
    from = Math.max(from, Math.min(near, latest));
  }
  return { from, to: Math.min(from + MOST_SECONDS, window.to) };
}

const canvas = h("canvas", { ariaLabel: "Heat map" });
const map = div("heat", canvas);
/** @type {{context: Context, from: number, weights: Float64Array}} Set before the map is shown. */
let data;
/** @type {[anchor: number, reached: number] | null} */
let drag = null;

const cellWidth = () =>
  Math.min((map.clientWidth - LEFT) / Math.ceil(data.weights.length / ROWS), WIDEST_CELL);
const cellHeight = () => Math.max(Math.floor((map.clientHeight - TOP) / ROWS), 1);

/** @param {PointerEvent} event */
function cellAt({ offsetX, offsetY }) {
  const row = Math.min(Math.max(Math.floor((offsetY - TOP) / cellHeight()), 0), ROWS - 1);
  const cell = Math.floor((offsetX - LEFT) / cellWidth()) * ROWS + row;
  return cell >= 0 && cell < data.weights.length ? cell : null;
}

/** @type {(cells: number[]) => Api.Range} */
function rangeOf(cells) {
  const { from } = data;
  return { from: from + Math.min(...cells) / ROWS, to: from + (Math.max(...cells) + 1) / ROWS };
}

/** @param {number} cell */
const isGap = (cell) =>
  !data.weights[cell] && inGap(data.from + (cell + 0.5) / ROWS, data.context.profile.gaps);

canvas.onpointerdown = (/** @type {PointerEvent} */ event) => {
  const cell = cellAt(event);
  if (event.button || cell === null) return;
  canvas.setPointerCapture(event.pointerId);
  drag = [cell, cell];
};
canvas.onpointermove = (/** @type {PointerEvent} */ event) => {
  const cell = cellAt(event);
  if (cell === null) return hideTooltip();
  if (drag) {
    drag[1] = cell;
    paint();
    return showTooltip(event, period(rangeOf(drag)));
  }
  const figure = intensity(data.weights[cell], 1 / ROWS, data.context.profile);
  showTooltip(event, div("name", period(rangeOf([cell]))), isGap(cell) ? "not recorded" : figure);
};
canvas.onpointerup = () => {
  if (drag) choose({ ...rangeChanges("", rangeOf(drag)), zoom: [] });
  drag = null;
};
canvas.onpointercancel = () => (drag = null);
canvas.onpointerleave = hideTooltip;
new ResizeObserver(() => data && paint()).observe(map);

function paint() {
  const { context, from, weights } = data;
  const [width, height] = [cellWidth(), cellHeight()];
  const ctx = prepareCanvas(canvas, map.clientWidth, TOP + ROWS * height);
  const selected = drag ? rangeOf(drag) : context.selection;
  const peak = largest(weights) || 1;
  const [heat, accent, hatched] = [themed("heat"), themed("accent"), hatching(ctx)];
  weights.forEach((weight, cell) => {
    const time = from + (cell + 0.5) / ROWS;
    const inside = selected && time >= selected.from && time < selected.to;
    const column = Math.floor(cell / ROWS);
    const [left, right] = [column, column + 1].map((edge) => Math.round(LEFT + edge * width));
    const y = TOP + (cell % ROWS) * height;
    ctx.fillStyle = inside ? accent : heat;
    ctx.globalAlpha = Math.max((weight / peak) ** 1.5, inside ? 0.25 : weight ? 0.1 : 0.025);
    if (isGap(cell)) Object.assign(ctx, { fillStyle: hatched, globalAlpha: 1 });
    ctx.fillRect(left, y, right - left - (width > 6 ? 1 : 0), height);
  });
  Object.assign(ctx, { globalAlpha: 1, fillStyle: themed("muted") });
  ctx.font = `11px ${themed("sans")}`;
  const step = roundStep(Math.max(70 / width, 1));
  const last = Math.min(weights.length / ROWS, (map.clientWidth - LEFT - 30) / width);
  for (let second = 0; second < last; second += step) {
    ctx.fillText(clock(from + second), LEFT + second * width, TOP / 2 - 1);
  }
  ctx.textAlign = "right";
  for (let row = 0; row < ROWS; row += 10) {
    ctx.fillText(`${(row * 1000) / ROWS} ms`, LEFT - 8, TOP + row * height + 6);
  }
}

const flame = flamePanel();
const [caption, below] = [div("toolbar"), div("stack")];
export const element = div("heat-view", div("card", caption, map), below);

/** @param {Context} context */
export async function load(context) {
  const { profile, window } = context;
  if (profile.level) {
    const why = `“${profile.title}” is a level, not a rate: see its track on the timeline.`;
    return () => emptyState("This profile has no heat map", why);
  }
  const shown = page(context);
  const [{ weights }, drawFlame] = await Promise.all([
    context.get("timeline", { ...context.filters, ...shown, bucket: 1 / ROWS }),
    flame.load(context),
  ]);
  return () => {
    const partial = shown.from > window.from || shown.to < window.to;
    fill(
      caption,
      span("muted", "A column is a second. Drag for stacks."),
      partial && span("", `Showing ${period(shown)}; select on the timeline to move.`),
      div("legend", "0", span("ramp"), intensity(largest(weights), 1 / ROWS, profile)),
    );
    element.classList.toggle("beside", shown.to - shown.from <= NARROW_SECONDS);
    data = { context, from: shown.from, weights };
    paint();
    showIn(below, flame.element, drawFlame);
  };
}
