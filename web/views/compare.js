// A differential flame graph: the selected time (B) against another range or recording (A).

import { button, card, div, emptyState, fill, h, remark, span, themed } from "../dom.js";
import { FlameGraph } from "../flamegraph.js";
import { rootFrame } from "../frames.js";
import { swatch } from "../palette.js";
import { queryString } from "../server.js";
import { choose, chosen, chosenList, chosenRange, linkTo, rangeChanges } from "../state.js";
import { aboutFunction } from "../table.js";
import { comparisonTree } from "../tree.js";
import { count, period, quantity, rate } from "../units.js";

/** @import { Context, Panel, View } from "../context.js" */
/** @import { Frame } from "../frames.js" */
/** @import { Query } from "../server.js" */
/** @import { Stacks, Tree } from "../tree.js" */

/**
 * @typedef {{file: string, stacks: Stacks, seconds: number, samples: number}} Side
 * @typedef {{function: string, caller: string | null, with_callees: boolean, a: number, b: number}} Change
 * @typedef {object} Verdict What `ebpfprof diff` says.
 * @property {Change[]} findings
 * @property {boolean} rest_changed
 * @property {number | null} rest_change
 * @property {number | null} sensitivity
 */

// A frame stays grey while its change is within this many standard deviations of sampling noise.
const DEVIATIONS = 3;

/** @type {(a: number, b: number) => string} */
function change(a, b) {
  if (a <= 0 || b <= a * 1e-9) return a <= 0 ? "new" : "gone";
  return `${b < a ? "−" : "+"}${count(Math.abs(100 * (b / a - 1)), 1)}%`;
}

/** @type {(context: Context, query: Query) => Promise<Compared>} */
async function fetchComparison({ answers, profile }, query) {
  /** @type {{a: Side, b: Side, verdict: Verdict | null}} */
  const { a, b, verdict } = await answers.ask("diff", query);
  const [scaleA, scaleB] = [a, b].map((side) => (profile.level ? 1 : 1 / (side.seconds || 1)));
  const tree = comparisonTree(a.stacks, scaleA, b.stacks, scaleB);
  const before = tree.before?.[0] ?? 0;
  const [sampleA, sampleB] = [before / (a.samples || 1), (tree.weight - before) / (b.samples || 1)];
  return { tree, verdict, fileA: a.file, sampleA, sampleB };
}

/**
 * @typedef {object} Compared
 * @property {Tree} tree
 * @property {Verdict | null} verdict
 * @property {string} fileA
 * @property {number} sampleA what one sample weighs in the tree
 * @property {number} sampleB
 */

/** @type {(compared: Compared) => (frame: Frame) => string} */
function changeColours({ sampleA, sampleB }) {
  const [same, more, less] = ["frame-neutral", "frame-more", "frame-less"].map(themed);
  return ({ total, before }) => {
    const growth = total - 2 * before;
    // Had nothing changed, both sides would be counts drawn from their mean.
    const noise = Math.sqrt((total / 2) * (sampleA + sampleB));
    if (Math.abs(growth) <= DEVIATIONS * noise) return same;
    return `hsl(${growth > 0 ? more : less} / ${Math.min(0.4 + Math.abs(growth) / total, 1)})`;
  };
}

/** @type {(verdict: Verdict | null, cost: (weight: number) => string) => HTMLElement[]} */
function verdictItems(verdict, cost) {
  if (!verdict) return [remark("The list needs the recording itself: ebpfprof serve FILE")];
  const items = verdict.findings.map(({ function: text, caller, with_callees, a, b }) => {
    const name = text.replace(/_\[k\]$/, "");
    const what = [with_callees && "with its callees", caller && `called from ${caller}`];
    return h(
      "li",
      { className: b > a ? "problem" : "" },
      h(
        "a",
        { href: linkTo(aboutFunction(name)) },
        h("strong", {}, `${name} ${change(a, b)}`),
        div("muted", [`${cost(a)} → ${cost(b)}`, ...what].filter(Boolean).join(", ")),
      ),
    );
  });
  if (!items.length) items.push(h("li", {}, "No change beyond the noise."));
  const { rest_changed, rest_change, sensitivity } = verdict;
  if (rest_changed && rest_change !== null) {
    const moved = `Costs moved together by ${change(1, 1 + rest_change)}`;
    items.push(remark(`${moved}: check that A and B did the same work.`));
  }
  const limit = sensitivity
    ? `A function with a tenth of the total must grow by about ${count(100 * sensitivity)}% to show.`
    : "There are too few samples to see any but the grossest change.";
  return [...items, remark(limit)];
}

/** @param {Context} context */
function howToCompare({ selection, whole }) {
  const middle = (whole.from + whole.to) / 2;
  const halves = {
    ...rangeChanges("a_", { from: whole.from, to: middle }),
    ...rangeChanges("", { from: middle, to: whole.to }),
  };
  const takeSelection = { ...rangeChanges("a_", selection), ...rangeChanges("", null) };
  return emptyState(
    "Compare two stretches of time",
    h("p", {}, "Drag over the timeline and make that range A. Then drag over another range, B."),
    div(
      "toolbar",
      selection && button(`Make ${period(selection)} A`, () => choose(takeSelection)),
      button("Compare the first half with the second", () => choose(halves)),
    ),
    h("p", {}, "To compare two recordings:"),
    h("code", {}, "ebpfprof serve NEW --baseline OLD"),
  );
}

/** @returns {Panel} */
function create() {
  const graph = new FlameGraph("Differential flame graph");
  const [toolbar, changes] = [div("toolbar"), h("ul", { className: "findings" })];
  const forgetA = () => choose({ ...rangeChanges("a_", null), diff_zoom: [] });
  const chooseAgain = button("Choose A again", forgetA);
  const keys = div(
    "legend",
    span("key", swatch("more"), "Dearer in B"),
    span("key", swatch("less"), "Cheaper"),
    span("key", swatch(""), "Within the noise"),
  );
  const graphCard = div("card stack", toolbar, graph.element);

  return {
    element: div("split graph-first", graphCard, card("Changes beyond the noise", changes)),
    async load(context) {
      const { summary, profile, selection } = context;
      const rangeA = chosenRange("a_", context.whole);
      if (!rangeA && !summary.has_baseline) return () => howToCompare(context);
      if (rangeA && !selection) {
        const next = h("p", {}, `A is ${period(rangeA)}. Now drag over the timeline to choose B.`);
        return () => emptyState("Choose the second range", next, button("Start again", forgetA));
      }
      const query = {
        ...context.filters,
        a_from: rangeA?.from,
        a_to: rangeA?.to,
        interpreter: chosen("interpreter"),
      };
      const compared = await context.answers.remember(`diff?${queryString(query)}`, () =>
        fetchComparison(context, query),
      );
      /** @type {(weight: number) => string} */
      const cost = (w) => (profile.level ? quantity(w, profile.unit) : rate(w, profile));
      /** @type {(frame: Frame) => string} */
      const figures = ({ total, before }) =>
        `${cost(before)} → ${cost(Math.max(total - before, 0))} (${change(before, total - before)})`;

      return () => {
        if (compared.tree.weight <= 0)
          return emptyState("Neither A nor B has any data", button("Start again", forgetA));
        const root = rootFrame(compared.tree, false);
        const a = rangeA ? period(rangeA) : compared.fileA;
        const b = selection ? period(selection) : summary.file;
        fill(
          toolbar,
          span("", h("strong", {}, "A "), a),
          span("", h("strong", {}, "B "), b),
          span("muted", figures(root)),
          rangeA && chooseAgain,
          keys,
        );
        fill(changes, ...verdictItems(compared.verdict, cost));
        graph.show({
          root,
          zoom: chosenList("diff_zoom"),
          figures,
          colour: changeColours(compared),
          onZoom: (frame) => choose({ diff_zoom: frame.path() }),
        });
      };
    },
  };
}

/** @type {View} */
export const compare = { id: "compare", title: "Compare", create };
