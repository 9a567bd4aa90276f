// A flame graph on a canvas, root at the top. The canvas is only as tall as its window.

import { div, h, hideTip, printable, showTip, span, surface, themed } from "./dom.js";
import { KINDS, kindColours, swatch } from "./palette.js";
import { percent, quantity } from "./units.js";

/** @import { Child } from "./dom.js" */
/** @import { Frame } from "./frames.js" */

const ROW = 19;
const NARROWEST = 1.5;
const PADDING = 4;

/**
 * @typedef {object} Picture
 * @property {Frame} root
 * @property {string[]} zoom the path of the frame that fills the width
 * @property {(frame: Frame) => string} figures
 * @property {(frame: Frame) => void} onZoom
 * @property {Uint8Array | null} [matches] by function id
 * @property {string} [search] when it changes, the widest match is brought into sight
 * @property {(frame: Frame) => string} [colour]
 */

/** @type {(unit: string) => (frame: Frame) => string} */
export const weightFigures = (unit) => (frame) => {
  /** @type {(weight: number) => string} */
  const both = (weight) => `${quantity(weight, unit)} (${percent(weight, frame.tree.weight)})`;
  return frame.upward ? both(frame.total) : `total ${both(frame.total)}, self ${both(frame.self)}`;
};

export class FlameGraph {
  /** @type {Picture | null} */
  #picture = null;
  /** @type {Frame | null} The frame that fills the width. */
  focus = null;
  /** @type {Frame | null} Where the keyboard is. */
  #cursor = null;
  /** @type {Frame[][]} */
  #rows = [];
  /** @type {[depth: number, left: number, weight: number][]} Runs of frames too thin to draw. */
  #slivers = [];
  /** @type {Frame[]} */
  #matched = [];
  #scale = 0;
  #canvas = h("canvas");
  #sheet = div("flame-sheet", this.#canvas);
  #spoken = h("div", { className: "spoken", role: "status" });

  /** @param {string} name for screen readers */
  constructor(name) {
    this.element = h(
      "div",
      { className: "flame", tabIndex: 0, role: "application", ariaLabel: name },
      this.#sheet,
      this.#spoken,
    );
    this.element.onscroll = () => this.#paint();
    this.element.onkeydown = (event) => this.#onKey(event);
    this.element.onblur = () => this.#moveCursor(null);
    this.#canvas.onmouseleave = hideTip;
    this.#canvas.onmousemove = (event) => {
      const frame = this.#frameAt(event);
      this.#canvas.style.cursor = frame ? "pointer" : "";
      if (frame) showTip(event, ...this.#describe(frame));
      else if (this.#overSliver(event))
        showTip(event, "Frames too thin to draw: zoom in on their caller");
      else hideTip();
    };
    this.#canvas.onclick = (event) => {
      const frame = this.#frameAt(event);
      hideTip();
      if (frame) this.#picture?.onZoom(frame);
    };
    new ResizeObserver(() => this.#redraw()).observe(this.element);
  }

  /** @param {Picture} picture */
  show(picture) {
    const previous = this.focus?.path().join() ?? "";
    const searched = this.#picture?.search;
    this.#picture = picture;
    this.focus = picture.root.follow(picture.zoom);
    this.#cursor &&= picture.root.follow(this.#cursor.path());
    this.#redraw();
    if (this.focus.path().join() !== previous) {
      // Some of the callers stay in sight, and most of the room goes to the callees.
      this.element.scrollTop = this.focus.depth * ROW - this.element.clientHeight / 3;
    } else if (picture.search !== searched && this.#matched.length) {
      this.#reveal(
        this.#matched.reduce((a, b) => (b.total > a.total ? b : a)),
        3 * ROW,
      );
    }
  }

  #redraw() {
    const { focus } = this;
    if (!focus || !this.element.clientWidth) return;
    this.#scale = this.element.clientWidth / focus.total;
    const narrowest = NARROWEST / this.#scale;
    this.#rows = focus.ancestry().map((frame) => [frame]);
    this.#slivers = [];
    for (let row = [focus]; row.length; this.#rows.push(row)) {
      /** @type {Frame[]} */
      const next = [];
      for (const frame of row) {
        let sliver = null;
        for (const child of frame.children()) {
          if (child.total >= narrowest) {
            next.push(child);
            sliver = null;
          } else if (sliver) sliver[2] += child.total;
          else {
            this.#slivers.push([child.depth, child.left, child.total]);
            sliver = this.#slivers[this.#slivers.length - 1];
          }
        }
      }
      row = next;
    }
    const matches = this.#picture?.matches;
    this.#matched = matches ? this.#rows.flat().filter((frame) => matches[frame.func.id]) : [];
    this.#sheet.style.height = `${this.#rows.length * ROW}px`;
    this.#paint();
  }

  /** @type {(frame: Frame) => [x: number, width: number]} */
  #extent(frame) {
    const focus = /** @type {Frame} */ (this.focus);
    if (frame.depth < focus.depth) return [0, focus.total * this.#scale];
    return [(frame.left - focus.left) * this.#scale, frame.total * this.#scale];
  }

  #paint() {
    const { focus } = this;
    if (!this.#picture || !focus) return;
    const { matches, colour } = this.#picture;
    const { clientWidth, clientHeight, scrollTop } = this.element;
    const pen = surface(this.#canvas, clientWidth, Math.min(clientHeight, this.#rows.length * ROW));
    const [ink, match, faded] = ["frame-ink", "frame-match", "frame-neutral"].map(themed);
    const byKind = kindColours();
    pen.font = `11.5px ${themed("mono")}`;
    const letter = pen.measureText("m").width;

    pen.fillStyle = faded;
    for (const [depth, left, weight] of this.#slivers) {
      const width = weight * this.#scale;
      if (width < 0.5) continue;
      pen.fillRect((left - focus.left) * this.#scale, depth * ROW - scrollTop, width, ROW - 1);
    }
    const first = Math.floor(scrollTop / ROW);
    for (const row of this.#rows.slice(first, first + clientHeight / ROW + 2)) {
      for (const frame of row) {
        const [x, width] = this.#extent(frame);
        const y = frame.depth * ROW - scrollTop;
        const matched = matches?.[frame.func.id];
        pen.globalAlpha = !matched && (matches || frame.depth < focus.depth) ? 0.45 : 1;
        pen.fillStyle = matched ? match : (colour?.(frame) ?? byKind(frame.func));
        pen.fillRect(x, y, width - (width > 4 ? 1 : 0.4), ROW - 1);
        const room = Math.floor((width - 2 * PADDING) / letter);
        if (room < 3) continue;
        pen.globalAlpha = Math.min(pen.globalAlpha + 0.3, 1);
        pen.fillStyle = ink;
        const text = shorten(printable(frame.func.name), room);
        pen.fillText(text, x + PADDING, y + ROW / 2, width - PADDING);
      }
    }
    // A strip along the top shows where the matches are, those out of sight too.
    Object.assign(pen, { globalAlpha: 1, fillStyle: match });
    for (const frame of this.#matched) {
      const [x, width] = this.#extent(frame);
      pen.fillRect(x, 0, width, 3);
    }
    if (this.#cursor) {
      const [x, width] = this.#extent(this.#cursor);
      Object.assign(pen, { strokeStyle: themed("text"), lineWidth: 2 });
      pen.strokeRect(x + 1, this.#cursor.depth * ROW - scrollTop + 1, width - 3, ROW - 3);
    }
  }

  /** @param {MouseEvent} event */
  #frameAt({ offsetX, offsetY }) {
    return this.#rows[Math.floor((offsetY + this.element.scrollTop) / ROW)]?.find((frame) => {
      const [x, width] = this.#extent(frame);
      return offsetX >= x && offsetX < x + width;
    });
  }

  /** @param {MouseEvent} event */
  #overSliver({ offsetX, offsetY }) {
    const row = Math.floor((offsetY + this.element.scrollTop) / ROW);
    const at = (this.focus?.left ?? 0) + offsetX / this.#scale;
    return this.#slivers.some(
      ([depth, left, weight]) => depth === row && at >= left && at < left + weight,
    );
  }

  /** @type {(frame: Frame, margin: number) => void} */
  #reveal(frame, margin) {
    const { scrollTop, clientHeight } = this.element;
    const top = frame.depth * ROW;
    this.element.scrollTop = Math.max(
      Math.min(scrollTop, top - margin),
      top + ROW + margin - clientHeight,
    );
  }

  /** @type {(frame: Frame) => Child[]} */
  #describe(frame) {
    const { name, kind, module, file } = frame.func;
    const home = [KINDS[kind] ?? kind, module !== kind && module, file].filter(Boolean).join(" · ");
    return [
      div("name", name),
      div("muted", swatch(kind), home),
      span("", this.#picture?.figures(frame)),
    ];
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const at = this.#cursor ?? this.focus;
    if (!at || event.altKey || event.ctrlKey || event.metaKey) return;
    const row = this.#rows[at.depth] ?? [];
    const callees = (this.#rows[at.depth + 1] ?? []).filter((frame) => frame.parent === at);
    /** @type {Record<string, Frame | null | undefined>} */
    const moves = {
      ArrowUp: at.parent,
      ArrowDown: callees.sort((a, b) => b.total - a.total)[0],
      ArrowLeft: row[row.indexOf(at) - 1],
      ArrowRight: row[row.indexOf(at) + 1],
    };
    if (event.key in moves) this.#moveCursor(moves[event.key] ?? at);
    else if (event.key === "Enter") this.#picture?.onZoom(at);
    else return;
    event.preventDefault();
  }

  /** @param {Frame | null} frame */
  #moveCursor(frame) {
    if (frame === this.#cursor) return;
    this.#cursor = frame;
    if (frame) {
      this.#spoken.textContent = `${printable(frame.func.name)}: ${this.#picture?.figures(frame)}`;
      this.#reveal(frame, 0);
    }
    this.#paint();
  }
}

/**
 * A qualified name keeps its end, which is the part that tells it from its neighbours.
 * @type {(name: string, room: number) => string}
 */
function shorten(name, room) {
  if (name.length <= room) return name;
  return /::|\+0x/.test(name) ? `…${name.slice(1 - room)}` : `${name.slice(0, room - 1)}…`;
}
