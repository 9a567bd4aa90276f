// Which frames of a flame graph are wide enough to draw, and where.

const NARROWEST = 1.5;
const NARROWEST_SLIVER = 0.5;

export class FlameLayout {
  /** @type {{depth: number, x: number, width: number}[]} Runs of frames too thin to draw. */
  slivers = [];

  /**
   * @param {Frame} focus fills the width, as its ancestors do
   * @param {number} width in pixels
   */
  constructor(focus, width) {
    this.focus = focus;
    this.width = width;
    this.scale = width / focus.total;
    /** By depth, left to right. */
    this.rows = focus.ancestry().map((frame) => [frame]);
    for (let row = [focus]; row.length; this.rows.push(row)) row = this.#below(row);
  }

  /** @param {Frame[]} row */
  #below(row) {
    const narrowest = NARROWEST / this.scale;
    const next = [];
    for (const frame of row) {
      let [left, thin] = [frame.left, 0];
      for (const child of frame.children()) {
        if (child.total < narrowest) thin += child.total;
        else {
          this.#addSliver(child.depth, left, thin);
          next.push(child);
          left = child.left + child.total;
          thin = 0;
        }
      }
      this.#addSliver(frame.depth + 1, left, thin);
    }
    return next;
  }

  /** @type {(depth: number, left: number, weight: number) => void} */
  #addSliver(depth, left, weight) {
    const width = weight * this.scale;
    if (width < NARROWEST_SLIVER) return;
    this.slivers.push({ depth, x: (left - this.focus.left) * this.scale, width });
  }

  /** @param {Frame} frame */
  extent(frame) {
    if (frame.depth < this.focus.depth) return { x: 0, width: this.width };
    return { x: (frame.left - this.focus.left) * this.scale, width: frame.total * this.scale };
  }

  /** @type {(depth: number, x: number) => Frame | "sliver" | undefined} */
  at(depth, x) {
    /** @param {{x: number, width: number}} box */
    const hit = (box) => x >= box.x && x < box.x + box.width;
    if (this.slivers.some((sliver) => sliver.depth === depth && hit(sliver))) return "sliver";
    return this.rows[depth]?.find((frame) => hit(this.extent(frame)));
  }
}
