// Two sides in one tree, and how far each part of it has moved.

import { Tree, isCode } from "./tree.js";

/** @import { Stacks } from "./tree.js" */

/**
 * @typedef {object} Side
 * @property {Stacks} stacks
 * @property {number} seconds
 * @property {number} samples
 * @property {string} [file]
 * @property {number} [from]
 * @property {number | null} [ops]
 *
 * @typedef {object} Change
 * @property {string} function
 * @property {string | null} [caller]
 * @property {boolean} [with_callees]
 * @property {number} a
 * @property {number} b
 *
 * @typedef {object} Diff As /api/diff sends it. Between two ranges, an export has no verdict.
 * @property {Side} a
 * @property {Side} b
 * @property {{findings: Change[], caveats: string[]} | null} verdict what `ebpfprof diff` says
 * @property {string[]} [remarks]
 */

// Among thousands of functions, some move by three standard deviations by chance.
const LISTED_DEVIATIONS = 4.5;
const SMALLEST_CHANGE = 0.01;

export class Comparison {
  /** What a sample of A and one of B weigh together in the tree. */
  #samples;

  /**
   * @param {Diff} diff
   * @param {boolean} level whether the weights are no rates
   */
  constructor(diff, level) {
    const { a, b } = diff;
    const [scaleA, scaleB] = [a, b].map((side) => 1 / (side.ops || (!level && side.seconds) || 1));
    this.diff = diff;
    this.tree = comparisonTree(a.stacks, scaleA, b.stacks, scaleB);
    const before = this.tree.before?.[0] ?? 0;
    this.#samples = before / (a.samples || 1) + (this.tree.weight - before) / (b.samples || 1);
  }

  /**
   * The growth, in standard deviations of sampling noise.
   * @type {(a: number, b: number) => number}
   */
  deviations(a, b) {
    // Had nothing changed, both sides would be counts drawn from their mean.
    return (b - a) / Math.sqrt(((a + b) / 2) * this.#samples);
  }

  /** @returns {Change[]} the verdict's, or else the functions whose own weight moved */
  changes() {
    if (this.diff.verdict) return this.diff.verdict.findings;
    const { before, func, parent, functions } = this.tree;
    const own = new Float64Array(functions.length);
    before?.forEach((weight, node) => {
      own[func[node]] += weight;
      if (node) own[func[parent[node]]] -= weight;
    });
    const smallest = SMALLEST_CHANGE * (before?.[0] ?? 0);
    return functions
      .filter(isCode)
      .map(({ id, name, self }) => ({ function: name, a: own[id], b: self - own[id] }))
      .filter(({ a, b }) => Math.abs(b - a) > smallest)
      .filter(({ a, b }) => Math.abs(this.deviations(a, b)) > LISTED_DEVIATIONS)
      .sort((one, other) => other.b - other.a - (one.b - one.a));
  }
}

/**
 * One tree of A and B, each scaled. Equal functions meet when frames are drawn.
 * @type {(a: Stacks, scaleA: number, b: Stacks, scaleB: number) => Tree}
 */
function comparisonTree(a, scaleA, b, scaleB) {
  const [shift, labelShift] = [b.parent.length - 1, b.labels.name.length];
  const count = shift + a.parent.length;
  const [parent, label] = [new Int32Array(count), new Int32Array(count)];
  const [self, before] = [new Float64Array(count), new Float64Array(count)];
  parent.set(b.parent);
  label.set(b.label);
  self.set(b.self.map((weight) => weight * scaleB));
  for (let node = 1; node < a.parent.length; node++) {
    parent[shift + node] = a.parent[node] && a.parent[node] + shift;
    label[shift + node] = a.label[node] + labelShift;
    self[shift + node] = before[shift + node] = a.self[node] * scaleA;
  }
  const labels = {
    name: b.labels.name.concat(a.labels.name),
    module: b.labels.module.concat(a.labels.module),
    kind: b.labels.kind.concat(a.labels.kind),
    file: b.labels.file.concat(a.labels.file),
    line: b.labels.line.concat(a.labels.line),
  };
  return new Tree({ labels, parent, label, self }, before);
}
