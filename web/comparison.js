// Merges both sides of a diff into one tree, and finds the frames that its findings cover.

import { Tree } from "#web/tree.js";

/** @type {(func: Func) => string} A function's name as a finding spells it. */
export const textOf = ({ name, kind }) => (kind === "kernel" ? `${name}_[k]` : name);

export class Comparison {
  /** The finding of each function that has one. */
  #findings;
  /** For each subtree, the weight that is in findings of growth, less that in savings. */
  #changed;

  /**
   * @param {Api.Diff} diff
   * @param {boolean} level whether the weights are amounts at one moment, and not sums over time
   */
  constructor(diff, level) {
    const { a, b, verdict } = diff;
    const [scaleA, scaleB] = [a, b].map((side) => 1 / (side.ops || (!level && side.seconds) || 1));
    this.diff = diff;
    this.tree = comparisonTree(a.stacks, scaleA, b.stacks, scaleB);
    this.#findings = this.tree.functions.map((func) => {
      const [text, file] = [textOf(func), func.file || null];
      return verdict.findings.find((found) => found.function === text && found.file === file);
    });
    this.#changed = this.#weighFindings();
  }

  /**
   * The share of a frame that is in findings of growth (up to 1) or of savings (down to -1).
   * @param {Frame} frame
   */
  changeOf({ func, members, total }) {
    const own = this.#findings[func.id];
    if (own) return { listed: true, share: Math.sign(own.growth) };
    let changed = 0;
    for (let at = 0; at < members.length; at += 2) changed += this.#changed[members[at]];
    return { listed: false, share: changed / total };
  }

  #weighFindings() {
    const { func, parent, self, functions } = this.tree;
    /** @type {(Api.Change | undefined)[]} The finding that each node's callees belong to. */
    const passedOn = [];
    const signed = self.map((weight, node) => {
      const [own, above] = [this.#findings[func[node]], passedOn[parent[node]]];
      const inherited = above?.without.includes(textOf(functions[func[node]])) ? undefined : above;
      passedOn[node] = own?.with_callees ? own : inherited;
      return weight * Math.sign((own ?? inherited)?.growth ?? 0);
    });
    return this.tree.subtreeSums(signed);
  }
}

/**
 * Puts A and B, each scaled, under one root. frames.js then merges equal functions.
 * @type {(a: Api.StackColumns, scaleA: number, b: Api.StackColumns, scaleB: number) => Tree}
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
