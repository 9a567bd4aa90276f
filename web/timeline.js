// The tracks above every view. Dragging over them selects the time that the views cover.

import { div, fill, h, hideTooltip, showTooltip, span } from "#web/dom.js";
import { inGap } from "#web/gaps.js";
import { hatching, prepareCanvas, themed } from "#web/palette.js";
import { choose, chosen, chosenRange, rangeChanges } from "#web/state.js";
import { loadTracks } from "#web/tracks.js";
import { clock, period, roundStep } from "#web/units.js";

/** @import { Track } from "#web/tracks.js" */

const AXIS = 18;

/** @type {(context: Context) => Api.Range | null} */
const compared = ({ whole }) => (chosen("view") === "compare" ? chosenRange("a_", whole) : null);

export class Timeline {
  #labels = div("track-labels");
  #canvas = h("canvas", { tabIndex: 0, ariaLabel: "Timeline" });
  #plot = div("track-plot", this.#canvas);
  element = h("section", { className: "timeline" }, this.#labels, this.#plot);
  /** @type {Context | null} */
  #context = null;
  /** @type {Track[]} */
  #tracks = [];
  /** @type {{anchor: number, x: number, range: Api.Range | null} | null} */
  #drag = null;
  // What is on the canvas, so that a zoom or a search does not pay for painting it again.
  #drawn = "";
  /** @type {unknown} */
  #cache = null;

  constructor() {
    const canvas = this.#canvas;
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      this.#drag = { anchor: this.#timeAt(event.offsetX), x: event.offsetX, range: null };
    };
    canvas.onpointermove = (event) => this.#onMove(event);
    canvas.onpointerup = () => {
      const drag = this.#drag;
      this.#drag = null;
      if (drag) choose(rangeChanges("", drag.range));
      this.#drawn = "";
    };
    canvas.onpointercancel = () => (this.#drag = null);
    canvas.onpointerleave = hideTooltip;
    canvas.onkeydown = (event) => this.#onKey(event);
    const observer = new ResizeObserver(() => this.#paint());
    for (const part of [this.#labels, this.#plot]) observer.observe(part);
  }

  /** @param {Context} context */
  async load(context) {
    const tracks = await loadTracks(context);
    return () => {
      this.#context = context;
      const { filters, window, profile } = context;
      const inputs = JSON.stringify([filters, window, profile, compared(context), themed("text")]);
      if (inputs === this.#drawn && context.cache === this.#cache) return;
      [this.#drawn, this.#cache] = [inputs, context.cache];
      this.#tracks = tracks;
      const labels = this.#tracks.map(({ title, format, peak }) => {
        return div("track-label", title, span("muted", `peak ${format(peak)}`));
      });
      fill(this.#labels, div("track-hint", "Drag to filter"), ...labels);
      this.#paint();
    };
  }

  /** @param {number} x rounded to what a pixel can tell apart */
  #timeAt(x) {
    const { from, to } = this.#context?.window ?? { from: 0, to: 0 };
    const perPixel = (to - from) / this.#plot.clientWidth;
    const grain = 10 ** Math.max(Math.round(Math.log10(perPixel)), -3);
    return Math.min(Math.max(Math.round((from + x * perPixel) / grain) * grain, from), to);
  }

  /** @param {PointerEvent} event */
  #onMove(event) {
    const time = this.#timeAt(event.offsetX);
    const drag = this.#drag;
    if (drag && (drag.range || Math.abs(event.offsetX - drag.x) > 2)) {
      drag.range = { from: Math.min(drag.anchor, time), to: Math.max(drag.anchor, time) };
      this.#paint();
      showTooltip(event, period(drag.range));
      return;
    }
    const readings = this.#tracks.map(({ title, values, start, bucket, gaps, format }) => {
      const value = values[Math.floor((time - start) / bucket)];
      if (value === undefined) return null;
      const reading = inGap(time, gaps) ? "not recorded" : format(value);
      return div("", span("muted", `${title} `), reading);
    });
    showTooltip(event, div("name", clock(time)), ...readings);
  }

  /** @param {KeyboardEvent} event arrows move the selection, and with Shift its end alone */
  #onKey(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction || !this.#context || event.altKey) return;
    event.preventDefault();
    const { window } = this.#context;
    const step = roundStep((window.to - window.from) / 20);
    const now = chosenRange("", window);
    let next = { from: window.from, to: window.from + step };
    if (now && event.shiftKey) next = { from: now.from, to: now.to + direction * step };
    else if (now) next = { from: now.from + direction * step, to: now.to + direction * step };
    if (next.from >= window.from - 1e-6 && next.from < Math.min(next.to - 1e-6, window.to)) {
      choose(rangeChanges("", next), { replace: true });
    }
  }

  #paint() {
    if (!this.#context) return;
    const { window, selection } = this.#context;
    const [width, height] = [this.#plot.clientWidth, this.#labels.clientHeight];
    const track = (height - AXIS) / this.#tracks.length;
    const ctx = prepareCanvas(this.#canvas, width, height);
    const length = window.to - window.from;
    if (length <= 0) return;
    /** @type {(time: number) => number} */
    const x = (time) => Math.round(((time - window.from) / length) * width);

    ctx.font = `11px ${themed("sans")}`;
    const step = roundStep((length * 90) / width);
    for (let tick = Math.ceil(window.from / step); tick * step < window.to; tick++) {
      ctx.fillStyle = themed("line");
      ctx.fillRect(x(tick * step), 0, 1, height);
      ctx.fillStyle = themed("muted");
      if (x(tick * step) < width - 40) ctx.fillText(clock(tick * step), x(tick * step) + 5, 10);
    }
    const hatched = hatching(ctx);
    this.#tracks.forEach(({ values, start, bucket, gaps, peak, colour }, index) => {
      const floor = AXIS + track * (index + 1);
      ctx.beginPath();
      ctx.moveTo(x(start) - 1, floor);
      values.forEach((value, at) => {
        const y = floor - (value / (peak || 1)) * (track - 5);
        ctx.lineTo(x(start + at * bucket), y);
        ctx.lineTo(x(start + (at + 1) * bucket), y);
      });
      ctx.fillStyle = ctx.strokeStyle = themed(colour);
      ctx.stroke();
      ctx.lineTo(x(start + values.length * bucket), floor);
      ctx.globalAlpha = 0.3;
      ctx.fill();
      ctx.globalAlpha = 1;
      ctx.fillStyle = hatched;
      for (const { from, to } of gaps) {
        const [left, top, across] = [x(from), floor - track + 1, x(to) - x(from)];
        ctx.clearRect(left, top, across, track);
        ctx.fillRect(left, top, across, track);
      }
    });

    const selected = this.#drag?.range ?? selection;
    const before = compared(this.#context);
    if (selected) {
      ctx.fillStyle = themed("veil");
      ctx.fillRect(0, AXIS, x(selected.from), height);
      ctx.fillRect(x(selected.to), AXIS, width, height);
    }
    /** @type {(range: Api.Range, colour: string, name: string) => void} */
    const bracket = (range, colour, name) => {
      const [left, across] = [x(range.from), x(range.to) - x(range.from)];
      Object.assign(ctx, { strokeStyle: colour, fillStyle: colour, lineWidth: 2 });
      ctx.strokeRect(left + 1, AXIS, Math.max(across - 2, 1), height - AXIS - 1);
      if (name) ctx.fillRect(left, AXIS, 18, 16);
      ctx.fillStyle = themed("panel");
      ctx.fillText(name, left + 5, AXIS + 8);
    };
    if (before) bracket(before, themed("muted"), "A");
    if (selected) bracket(selected, themed("accent"), before ? "B" : "");
  }
}
