// A port of ebpfprof/analysis/diff.py, which explains the method, for ranges of an HTML export.
// The cases in tests/vectors/ hold the two equal.

import { textOf } from "#web/comparison.js";
import { isCode } from "#web/tree.js";
import { movedCallees } from "#web/offline/moves.js";
import * as noise from "#web/offline/noise.js";

/** @import { Part, SamplePool } from "#web/offline/sample_pool.js" */

/**
 * @typedef {{evidence: number, grew: boolean}} Shift
 * @typedef {Shift & {func: number, callees: boolean, without: number[]}} Candidate
 */

const DRIFT = 0.25;
const SMALLEST_CHANGE = 0.01;
const MOST_CHANGES = 25;
const MOST_TRIED = 200;
const TIE = 4;

export class Search {
  #pools;
  #perSecond;
  #units;
  #totals;
  #limit;
  #functions;

  /**
   * @param {SamplePool[]} pools A and B
   * @param {number[] | null} seconds of each, unless the profile is a level
   */
  constructor(pools, seconds) {
    this.#pools = pools;
    this.#functions = pools[0].tree.functions;
    this.#perSecond = Boolean(seconds);
    this.#units = (seconds ?? [1, 1]).map((unit) => unit || 1);
    this.#totals = this.#costs(pools);
    this.#limit = noise.threshold(this.#countTests());
  }

  /** @returns {Omit<Api.Comparison, "profile" | "unit" | "per" | "caveats" | "counted">} */
  run() {
    const [a, b] = this.#pools;
    const everything = this.#rest();
    const moved = [];
    for (let found; moved.length < MOST_CHANGES && (found = this.#next());) {
      moved.push({ found, parts: this.#split(found).own });
      for (const pool of this.#pools) pool.remove(pool.nodesOf(found));
    }

    const rest = this.#rest();
    const [restA, restB] = this.#costs(rest);
    const factor = restA > 0 && restB > 0 ? restB / restA : null;
    const paced = factor && this.#perSecond && !this.#beyondDrift(everything, DRIFT);
    const restChanged = a.samples > 0 && b.samples > 0 && this.#beyondDrift(rest, DRIFT) && !paced;
    const saves = (/** @type {Api.Change} */ change) =>
      +((change.against_rest || change.growth) < 0);
    const changes = moved
      .map(({ found, parts }) => this.#change(found, parts, factor, restChanged))
      .sort((x, y) => saves(x) - saves(y) || Math.abs(y.growth) - Math.abs(x.growth));
    return {
      samples_a: a.samples,
      samples_b: b.samples,
      total_a: this.#totals[0],
      total_b: this.#totals[1],
      rest_change: factor && factor - 1,
      rest_changed: restChanged,
      sensitivity: noise.smallestVisible(0.1, a.samples, b.samples, this.#limit),
      findings: restChanged ? [...changes, ...this.#movedWithRest()] : changes,
    };
  }

  #countTests() {
    const tests = new Set();
    for (const callees of [false, true]) {
      const sides = this.#pools.map((pool) => pool.costs(callees));
      for (const { id } of this.#functions) {
        const large = sides.some(({ costs, whole }) => costs[id] >= SMALLEST_CHANGE * whole);
        if (large) tests.add(`${sides[0].costs[id]} ${sides[1].costs[id]}`);
      }
    }
    return tests.size;
  }

  /** @returns {Candidate[]} */
  #candidates() {
    return [false, true].flatMap((callees) => {
      const [a, b] = this.#pools.map((pool) => pool.costs(callees));
      if (Math.min(a.whole, b.whole) <= 0) return [];
      return this.#functions.filter(isCode).flatMap(({ id }) => {
        const shift = this.#notable(a.costs[id], a.whole, b.costs[id], b.whole);
        return shift ? [{ ...shift, func: id, callees, without: [] }] : [];
      });
    });
  }

  /** @type {(a: number, wholeA: number, b: number, wholeB: number) => Shift | null} */
  #notable(a, wholeA, b, wholeB) {
    const shift = b / wholeB - a / wholeA;
    if (Math.abs(shift) * wholeA < SMALLEST_CHANGE * this.#pools[0].weight) return null;
    const [unitA, unitB] = this.#pools.map((pool) => pool.sampleWeight);
    const found = noise.evidence(a / unitA, wholeA / unitA, b / unitB, wholeB / unitB);
    return found >= this.#limit ** 2 ? { evidence: found, grew: shift > 0 } : null;
  }

  #next() {
    const [candidates, judged] = [this.#candidates(), new Map()];
    for (;;) {
      const best = this.#best(candidates, judged);
      if (!best?.callees || best.without.length) return best;
      const [less, more] = best.grew ? [0, 1] : [1, 0];
      const least = this.#units[more] / this.#units[less] / (1 + DRIFT);
      const without = movedCallees(best.func, this.#pools[more], this.#pools[less], least);
      if (without?.length === 0) return best;
      candidates.splice(candidates.indexOf(best), 1);
      if (!without) continue;
      const { own, rest } = this.#split({ ...best, without });
      const [a, b] = own.map((part) => part.weight);
      const shift = this.#notable(a, a + rest[0].weight, b, b + rest[1].weight);
      if (shift) candidates.push({ ...best, ...shift, without });
    }
  }

  /** @type {(candidates: Candidate[], judged: Map<Candidate, boolean>) => Candidate | null} */
  #best(candidates, judged) {
    /** @type {Candidate[]} */
    const ties = [];
    const ranked = [...candidates].sort((x, y) => y.evidence - x.evidence);
    for (const one of ranked.slice(0, MOST_TRIED)) {
      if (ties.length && one.evidence < ties[0].evidence * 0.95 - TIE) break;
      if (!judged.has(one)) judged.set(one, this.#beyondNoise(one));
      if (judged.get(one)) ties.push(one);
    }
    const [up, down] = [true, false].map((way) => ties.find((tie) => tie.grew === way));
    if (!up && !down) return null;
    let grew = Boolean(up);
    if (up && down && !this.#perSecond) {
      const [whenUp, whenDown] = [up, down].map((tie) => this.#restMovement(tie));
      grew = whenUp === whenDown ? ties[ties.length - 1].grew : whenUp < whenDown;
    }
    const pool = this.#pools[+grew];
    return ties
      .filter((tie) => tie.grew === grew)
      .map((tie) => ({ tie, depth: pool.meanDepth(tie.func) }))
      .sort((x, y) => y.depth - x.depth || +x.tie.callees - +y.tie.callees)[0].tie;
  }

  /** @param {Candidate} candidate */
  #split(candidate) {
    const sides = this.#pools.map((pool) => {
      const nodes = pool.nodesOf(candidate);
      const others = pool.scope(candidate.callees).map((is, node) => is & ~nodes[node]);
      return [pool.part(nodes), pool.part(others)];
    });
    return { own: sides.map(([own]) => own), rest: sides.map(([, rest]) => rest) };
  }

  /** @param {Candidate} candidate */
  #beyondNoise(candidate) {
    const { own, rest } = this.#split(candidate);
    const kernel = this.#functions[candidate.func].kind === "kernel";
    return noise.deviations(own, rest, candidate.evidence, kernel) >= this.#limit;
  }

  /** @param {Candidate} candidate */
  #restMovement(candidate) {
    const [a, b] = this.#costs(this.#split(candidate).rest);
    return Math.abs(a - b) / Math.max(a + b, 1e-300);
  }

  #movedWithRest() {
    const [a, b] = this.#pools.map((pool) => pool.costs(false).costs);
    const shifts = a.map((cost, id) => Math.abs(b[id] / this.#units[1] - cost / this.#units[0]));
    return [...shifts.keys()]
      .filter((func) => shifts[func] > SMALLEST_CHANGE * this.#totals[0])
      .sort((x, y) => shifts[y] - shifts[x])
      .slice(0, MOST_CHANGES)
      .flatMap((func) => {
        const candidate = { func, callees: false, evidence: 0, grew: false, without: [] };
        const { own } = this.#split(candidate);
        return this.#beyondDrift(own, 0) ? [this.#change(candidate, own, null, true)] : [];
      });
  }

  #rest() {
    return this.#pools.map((pool) => pool.part(pool.scope(false)));
  }

  /** @param {{weight: number}[]} parts */
  #costs(parts) {
    return parts.map(({ weight }, side) => weight / this.#units[side]);
  }

  /** @type {(parts: Part[], drift: number) => boolean} */
  #beyondDrift(parts, drift) {
    return noise.beyondDrift(parts, this.#units[0] / this.#units[1], drift, this.#limit);
  }

  /** @type {(found: Candidate, parts: Part[], factor: number | null, restChanged: boolean) => Api.Change} */
  #change(found, parts, factor, restChanged) {
    const [a, b] = this.#costs(parts);
    let growth = b - a;
    if (factor && !restChanged) growth = (found.grew ? Math.max : Math.min)(growth, b / factor - a);
    const func = this.#functions[found.func];
    const caller = this.#pools[b ? 1 : 0].mainCaller(found.func);
    return {
      function: textOf(func),
      file: func.file || null,
      caller: caller && textOf(caller),
      with_callees: found.callees,
      a,
      b,
      against_rest: a && factor ? b / factor / a - 1 : null,
      growth: growth / (this.#totals[0] || this.#totals[1]),
      without: found.without.map((id) => textOf(this.#functions[id])).sort(),
    };
  }
}
