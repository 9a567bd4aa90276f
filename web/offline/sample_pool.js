// A port of ebpfprof/analysis/sample_pool.py: one side's samples that no finding explains yet.

import { isCode } from "#web/tree.js";

/**
 * @typedef {{node: number, slice: number, weight: number, count: number}} Row The sum of one
 *   thread's events with one stack, in a tenth of the time.
 * @typedef {{slices: Float64Array, weight: number, variance: number}} Part
 * @typedef {Uint8Array} Nodes a mask over the tree's nodes
 */

export const SLICES = 10;

export class SamplePool {
  #rows;
  #complete;
  #left;
  #depth;

  /**
   * @param {Tree} tree of both sides, whose own weights are not used
   * @param {Row[]} rows
   * @param {(name: string) => boolean} isInterrupt
   */
  constructor(tree, rows, isInterrupt) {
    const { func, functions, parent } = tree;
    this.tree = tree;
    this.#rows = rows;
    this.self = new Float64Array(func.length);
    for (const { node, weight } of rows) this.self[node] += weight;
    this.total = tree.subtreeSums(this.self.slice());
    this.#depth = new Int32Array(func.length);
    for (let node = 1; node < func.length; node++)
      this.#depth[node] = this.#depth[parent[node]] + 1;

    const inCode = this.where((id) => isCode(functions[id]));
    const truncated = this.where((id) => functions[id].key === "[truncated]@unmeasured");
    const interrupted = this.below(this.where((id) => isInterrupt(functions[id].name)));
    this.#complete = this.below(truncated).map((is) => 1 - is);
    this.#left = inCode.map((is, node) => is & ~interrupted[node]);

    const measured = this.part(this.#left);
    this.sampleWeight = measured.weight > 0 ? measured.variance / measured.weight : 1;
    this.samples = rows.reduce((samples, { node, count }) => samples + inCode[node] * count, 0);
    this.weight = this.total[0];
  }

  /** @type {(wanted: (func: number) => boolean) => Nodes} */
  where(wanted) {
    const [{ func }, marked] = [this.tree, this.tree.functions.map(({ id }) => +wanted(id))];
    return new Uint8Array(func.length).map((_, node) => marked[func[node]]);
  }

  /** @type {(marked: Nodes) => Nodes} The marked nodes and their descendants. */
  below(marked) {
    const [nodes, { parent }] = [marked.slice(), this.tree];
    for (let node = 1; node < nodes.length; node++) nodes[node] |= nodes[parent[node]];
    return nodes;
  }

  /** @type {(callees: boolean) => Nodes} */
  scope(callees) {
    return callees ? this.#left.map((is, node) => is & this.#complete[node]) : this.#left;
  }

  /** @type {(callees: boolean) => {costs: Float64Array, whole: number}} By function. */
  costs(callees) {
    const { func, functions } = this.tree;
    const [scope, costs] = [this.scope(callees), new Float64Array(functions.length)];
    const weights = this.self.map((weight, node) => weight * scope[node]);
    const totals = this.tree.subtreeSums(weights.slice());
    if (callees) this.tree.eachOutermost((node, id) => (costs[id] += totals[node]));
    else weights.forEach((weight, node) => (costs[func[node]] += weight));
    return { costs, whole: totals[0] };
  }

  /** @type {(candidate: {func: number, callees: boolean, without: number[]}) => Nodes} */
  nodesOf({ func, callees, without }) {
    const [own, scope] = [this.where((id) => id === func), this.scope(callees)];
    const nodes = callees ? this.below(own) : own;
    const excluded = this.where((id) => without.includes(id));
    const moved = this.below(excluded.map((is, node) => is & nodes[node]));
    return nodes.map((is, node) => is & ~moved[node] & scope[node]);
  }

  /** @type {(nodes: Nodes) => Part} */
  part(nodes) {
    const part = { slices: new Float64Array(SLICES), weight: 0, variance: 0 };
    for (const { node, slice, weight, count } of this.#rows) {
      if (!nodes[node]) continue;
      part.slices[slice] += weight;
      part.weight += weight;
      part.variance += weight ** 2 / Math.max(count, 1);
    }
    return part;
  }

  /** @param {number} func */
  meanDepth(func) {
    let [depths, weight] = [0, 0];
    for (const node of this.tree.outermostOf(func)) {
      depths += this.#depth[node] * this.total[node];
      weight += this.total[node];
    }
    return depths / Math.max(weight, 1);
  }

  /** @param {number} wanted */
  mainCaller(wanted) {
    const { func, parent, functions } = this.tree;
    const weights = new Float64Array(functions.length);
    for (const node of this.tree.outermostOf(wanted))
      weights[func[parent[node]]] += this.total[node];
    const half = weights.reduce((whole, weight) => whole + weight) / 2;
    return functions.find((caller) => weights[caller.id] > half && isCode(caller)) ?? null;
  }

  /** @param {Nodes} nodes */
  remove(nodes) {
    this.#left = this.#left.map((is, node) => is & ~nodes[node]);
  }
}
