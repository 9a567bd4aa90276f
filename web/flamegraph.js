// A flame graph on a canvas, root at the top. The canvas is only as tall as its window.

import { div, h, hideTooltip, printable, showTooltip, span } from "#web/dom.js";
import { FlameLayout } from "#web/flame_layout.js";
import { KINDS, kindColours, prepareCanvas, swatch, themed } from "#web/palette.js";
import { choose, chosen, chosenList } from "#web/state.js";
import { portion } from "#web/units.js";

const ROW = 19;
const PADDING = 4;

/**
 * @typedef {object} FlameOptions
 * @property {Frame} root
 * @property {(frame: Frame) => string} figures
 * @property {Uint8Array | null} [matches] of the search, by function id
 * @property {(frame: Frame) => string} [colour]
 */

/** @type {(unit: string) => (frame: Frame) => string} */
export const weightFigures = (unit) => (frame) => {
  const [total, self] = [frame.total, frame.self].map((w) => portion(w, frame.tree.weight, unit));
  return frame.upward ? total : `total ${total}, self ${self}`;
};

export class FlameGraph {
  /** @type {FlameOptions | null} */
  #options = null;
  /** @type {FlameLayout | null} */
  #layout = null;
  /** @type {Frame | null} Where the keyboard is. */
  #cursor = null;
  /** @type {Frame[]} */
  #matched = [];
  #search = "";
  #painted = { clientHeight: 0, scrollTop: 0 };
  #canvas = h("canvas");
  #sheet = div("flame-sheet", this.#canvas);
  #spoken = h("div", { className: "spoken", role: "status" });

  /**
   * @param {string} name for screen readers
   * @param {string} zoomName of its zoom in the state; without one, a click opens the flame view
   */
  constructor(name, zoomName = "") {
    this.zoomName = zoomName;
    const traits = { className: "flame", tabIndex: 0, role: "application", ariaLabel: name };
    this.element = h("div", traits, this.#sheet, this.#spoken);
    this.element.onscroll = () => this.#catchUp();
    this.element.onkeydown = (event) => this.#onKey(event);
    this.element.onblur = () => this.#moveCursor(null);
    this.#canvas.onmouseleave = hideTooltip;
    this.#canvas.onmousemove = (event) => {
      const found = this.#under(event);
      this.#canvas.style.cursor = typeof found === "object" ? "pointer" : "";
      if (!found) hideTooltip();
      else if (found === "sliver")
        showTooltip(event, "Too thin to draw: zoom in on the frame above");
      else showTooltip(event, ...this.#describe(found));
    };
    this.#canvas.onclick = (event) => {
      const found = this.#under(event);
      hideTooltip();
      if (typeof found === "object") this.#zoomTo(found);
    };
    new ResizeObserver(() => this.#catchUp()).observe(this.element);
  }

  /** @param {FlameOptions} options */
  show(options) {
    const [zoomed, searched] = [this.#layout?.focus.path().join() ?? "", this.#search];
    const focus = options.root.follow(chosenList(this.zoomName));
    [this.#options, this.#search] = [options, chosen("search")];
    this.#cursor &&= options.root.follow(this.#cursor.path());
    this.#layOut(focus);
    if (focus.path().join() !== zoomed) {
      // Some of the callers stay in sight, and most of the room goes to the callees.
      this.element.scrollTop = focus.depth * ROW - this.element.clientHeight / 3;
    } else if (this.#search !== searched && this.#matched.length) {
      const widest = this.#matched.reduce((a, b) => (b.total > a.total ? b : a));
      this.#reveal(widest, 3 * ROW);
    }
    this.#paint();
  }

  /** @param {Frame} frame */
  #zoomTo(frame) {
    const zoom = frame.path();
    choose(this.zoomName ? { [this.zoomName]: zoom } : { view: "flame", zoom, inverted: null });
  }

  #catchUp() {
    const { clientWidth, clientHeight, scrollTop } = this.element;
    if (!this.#layout || !clientWidth) return;
    if (clientWidth !== this.#layout.width) this.#layOut(this.#layout.focus);
    else if (clientHeight === this.#painted.clientHeight && scrollTop === this.#painted.scrollTop)
      return;
    this.#paint();
  }

  /** @param {Frame} focus */
  #layOut(focus) {
    const width = this.element.clientWidth;
    if (this.#layout?.focus !== focus || this.#layout.width !== width) {
      this.#layout = new FlameLayout(focus, width);
    }
    const { rows } = this.#layout;
    const matches = this.#options?.matches;
    this.#matched = matches ? rows.flat().filter((frame) => matches[frame.func.id]) : [];
    this.#sheet.style.height = `${rows.length * ROW}px`;
  }

  #paint() {
    const layout = this.#layout;
    if (!this.#options || !layout) return;
    const { matches, colour } = this.#options;
    const { clientHeight, scrollTop } = this.element;
    this.#painted = { clientHeight, scrollTop };
    const height = Math.min(clientHeight, layout.rows.length * ROW);
    const ctx = prepareCanvas(this.#canvas, layout.width, height);
    const [ink, match, faded] = ["frame-ink", "frame-match", "frame-neutral"].map(themed);
    const byKind = kindColours();
    ctx.font = `11.5px ${themed("mono")}`;
    const letter = ctx.measureText("m").width;
    /** @type {(x: number, y: number, width: number) => void} Whole pixels are sharp and quick. */
    const box = (x, y, width) => {
      const across = Math.round(x + width) - Math.round(x);
      ctx.fillRect(Math.round(x), y, across > 2 ? across - 1 : across, ROW - 1);
    };

    ctx.fillStyle = faded;
    for (const { depth, x, width } of layout.slivers) box(x, depth * ROW - scrollTop, width);
    const first = Math.floor(scrollTop / ROW);
    for (const row of layout.rows.slice(first, first + clientHeight / ROW + 2)) {
      for (const frame of row) {
        const { x, width } = layout.extent(frame);
        const y = frame.depth * ROW - scrollTop;
        const matched = matches?.[frame.func.id];
        const dimmed = !matched && (matches || frame.depth < layout.focus.depth);
        ctx.globalAlpha = dimmed ? 0.45 : 1;
        ctx.fillStyle = matched ? match : (colour?.(frame) ?? byKind(frame.func));
        box(x, y, width);
        const room = Math.floor((width - 2 * PADDING) / letter);
        if (room < 4) continue;
        ctx.globalAlpha = dimmed ? 0.75 : 1;
        ctx.fillStyle = ink;
        const text = shorten(printable(frame.func.name), room);
        ctx.fillText(text, Math.round(x) + PADDING, y + ROW / 2, width - PADDING);
      }
    }
    // A strip along the top shows where the matches are, those out of sight too.
    Object.assign(ctx, { globalAlpha: 1, fillStyle: match });
    for (const frame of this.#matched) {
      const { x, width } = layout.extent(frame);
      ctx.fillRect(x, 0, width, 3);
    }
    if (this.#cursor) {
      const { x, width } = layout.extent(this.#cursor);
      Object.assign(ctx, { strokeStyle: themed("text"), lineWidth: 2 });
      ctx.strokeRect(x + 1, this.#cursor.depth * ROW - scrollTop + 1, width - 3, ROW - 3);
    }
  }

  /** @param {MouseEvent} event */
  #under({ offsetX, offsetY }) {
    return this.#layout?.at(Math.floor((offsetY + this.element.scrollTop) / ROW), offsetX);
  }

  /** @type {(frame: Frame, margin: number) => void} */
  #reveal(frame, margin) {
    const { scrollTop, clientHeight } = this.element;
    const top = frame.depth * ROW;
    const least = top + ROW + margin - clientHeight;
    this.element.scrollTop = Math.max(Math.min(scrollTop, top - margin), least);
  }

  /** @type {(frame: Frame) => Child[]} */
  #describe(frame) {
    const { name, kind, module, file } = frame.func;
    const home = [KINDS[kind] ?? kind, module !== kind && module, file].filter(Boolean).join(" · ");
    const figures = this.#options?.figures(frame);
    return [div("name", name), div("muted", swatch(kind), home), span("", figures)];
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (!this.#layout || event.altKey || event.ctrlKey || event.metaKey) return;
    const { rows, focus } = this.#layout;
    const at = this.#cursor ?? focus;
    const row = rows[at.depth] ?? [];
    const callees = (rows[at.depth + 1] ?? []).filter((frame) => frame.parent === at);
    /** @type {Record<string, Frame | null | undefined>} */
    const moves = {
      ArrowUp: at.parent,
      ArrowDown: callees.sort((a, b) => b.total - a.total)[0],
      ArrowLeft: row[row.indexOf(at) - 1],
      ArrowRight: row[row.indexOf(at) + 1],
    };
    if (event.key in moves) this.#moveCursor(moves[event.key] ?? at);
    else if (event.key === "Enter") this.#zoomTo(at);
    else return;
    event.preventDefault();
  }

  /** @param {Frame | null} frame */
  #moveCursor(frame) {
    if (frame === this.#cursor) return;
    this.#cursor = frame;
    if (frame) {
      this.#spoken.textContent = `${printable(frame.func.name)}: ${this.#options?.figures(frame)}`;
      this.#reveal(frame, 0);
    }
    this.#paint();
  }
}

/**
 * A qualified name loses its scopes first, and an address its module: the end tells them apart.
 * @type {(name: string, room: number) => string}
 */
function shorten(name, room) {
  if (name.length <= room) return name;
  const scopes = name.replace(/<.*/, "").lastIndexOf("::");
  const own = scopes < 0 ? name : name.slice(scopes + 2);
  if (own.length < room || /\+0x\w+$/.test(name)) return `…${name.slice(1 - room)}`;
  return own.length === room ? own : `${own.slice(0, room - 1)}…`;
}
