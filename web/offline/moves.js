// ebpfprof/analysis/moves.py, for an HTML export: finds code that only moved under another caller.

import { evidence } from "#web/offline/noise.js";
import { sum } from "#web/units.js";

/** @import { Nodes, SamplePool } from "#web/offline/sample_pool.js" */
/** @typedef {{callee: number, before: number, after: number}} Call */

const MOST_MOVED = 25;
const [CALL_EVIDENCE, GROUP_EVIDENCE] = [9, 4];
const [CALL_EXPLAINS, GROUP_EXPLAINS] = [0.25, 0.5];
const NEARLY_ALL = 0.9;
const LEAST_FALL = 0.1;
const LEAST_OUTSIDE = 0.05;

class Split {
  /**
   * @param {SamplePool} pool
   * @param {number} func
   */
  constructor(pool, func) {
    const [own, scope] = [pool.where((id) => id === func), pool.scope(true)];
    this.pool = pool;
    this.under = pool.below(own);
    this.beside = this.under.map((is) => 1 - is);
    this.callees = this.under.map((is, node) => is & ~own[node]);
    this.weights = pool.self.map((weight, node) => weight * scope[node]);
    this.whole = sum(this.weights);
    this.inside = this.#weightOf(this.under);
    this.outside = Math.max(this.whole - this.inside, LEAST_OUTSIDE * this.whole);
  }

  /** @type {(within: Nodes, visit: (node: number, func: number, total: number) => void) => void} */
  eachTotal(within, visit) {
    const totals = this.pool.tree.subtreeSums(this.weights.map((w, node) => w * within[node]));
    this.pool.tree.eachOutermost((node, func) => visit(node, func, totals[node]), within);
  }

  /** @param {Set<number>} functions */
  outsideUnder(functions) {
    const nodes = this.pool.below(this.pool.where((id) => functions.has(id)));
    return this.#weightOf(nodes.map((is, node) => is & this.beside[node]));
  }

  /** @param {Set<number>} functions */
  topmostCallees(functions) {
    const { pool, callees } = this;
    const { parent, func } = pool.tree;
    const marked = pool.where((id) => functions.has(id)).map((is, node) => is & callees[node]);
    const [below, totals] = [pool.below(marked), pool.tree.subtreeSums(this.weights.slice())];
    return new Set(func.filter((_, n) => marked[n] && !below[parent[n]] && totals[n] > 0));
  }

  /** @param {number} func */
  drop(func) {
    const { pool, under } = this;
    const own = pool.where((id) => id === func);
    const [within, anywhere] = [pool.below(own.map((is, n) => is & under[n])), pool.below(own)];
    this.weights = this.weights.map((w, node) => ((under[node] ? within : anywhere)[node] ? 0 : w));
    this.inside = this.#weightOf(under);
    this.outside = Math.max(this.#weightOf(this.beside), LEAST_OUTSIDE * this.whole);
  }

  /** @param {Nodes} nodes */
  #weightOf(nodes) {
    return this.weights.reduce((total, weight, node) => total + weight * nodes[node], 0);
  }
}

/** @type {(loser: Split, gainer: Split) => Call[]} */
function callsOutside(loser, gainer) {
  const { func, parent, functions } = loser.pool.tree;
  /** @type {Map<number, Call>} */
  const calls = new Map();
  for (const side of [loser, gainer]) {
    side.eachTotal(side.beside, (node, callee, total) => {
      if (!total) return;
      const key = callee * functions.length + func[parent[node]];
      const call = calls.get(key) ?? { callee, before: 0, after: 0 };
      call[side === loser ? "before" : "after"] += total;
      calls.set(key, call);
    });
  }
  return [...calls.values()];
}

/** @type {(before: number, after: number, loser: Split, gainer: Split, needed: number) => boolean} */
function fell(before, after, loser, gainer, needed) {
  const [unitA, unitB] = [loser.pool.sampleWeight, gainer.pool.sampleWeight];
  const [wholeA, wholeB] = [loser.outside, gainer.outside];
  return (
    evidence(before / unitA, wholeA / unitA, after / unitB, wholeB / unitB) >= needed &&
    after * (wholeA - before) < (1 - LEAST_FALL) * before * (wholeB - after)
  );
}

/** @type {(func: number, more: SamplePool, less: SamplePool, leastScale: number) => number[] | null} */
export function movedCallees(func, more, less, leastScale) {
  const [gainer, loser] = [new Split(more, func), new Split(less, func)];
  const [scale, count] = [gainer.whole / loser.whole, more.tree.functions.length];
  const moved = [];
  while (moved.length < MOST_MOVED) {
    const [gained, had, loss] = [0, 0, 0].map(() => new Float64Array(count));
    gainer.eachTotal(gainer.callees, (_, callee, total) => (gained[callee] += total));
    loser.eachTotal(loser.callees, (_, callee, total) => (had[callee] += total));
    for (const { callee, before, after } of callsOutside(loser, gainer)) {
      const cheaper = before >= NEARLY_ALL * loser.outside && after < before * leastScale;
      if (cheaper || fell(before, after, loser, gainer, CALL_EVIDENCE)) {
        loss[callee] += Math.max(before * scale - after, 0);
      }
    }
    const offsets = loss.map((lost, callee) => {
      const gain = gained[callee] - had[callee] * scale;
      return lost >= CALL_EXPLAINS * gain ? Math.min(gain, lost) : 0;
    });
    const most = offsets.reduce((a, b) => Math.max(a, b));
    if (most <= 0) break;
    const tied = [...offsets.keys()].filter((callee) => offsets[callee] === most);
    const callee = tied.reduce((a, b) => (more.meanDepth(b) < more.meanDepth(a) ? b : a));
    moved.push(callee);
    for (const side of [gainer, loser]) side.drop(callee);
  }

  const elsewhere = new Set(callsOutside(loser, gainer).map(({ callee }) => callee));
  const group = gainer.topmostCallees(elsewhere);
  const [before, after] = [loser.outsideUnder(group), gainer.outsideUnder(group)];
  const explains =
    before * scale - after >= GROUP_EXPLAINS * (gainer.inside - loser.inside * scale);
  return explains && fell(before, after, loser, gainer, GROUP_EVIDENCE) ? null : moved;
}
