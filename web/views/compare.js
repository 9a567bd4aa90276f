// A differential flame graph: the selected time (B) against another range or recording (A).

import { Comparison } from "../comparison.js";
import { searchBox } from "../controls.js";
import { button, card, div, emptyState, fill, h, remark, span, themed } from "../dom.js";
import { FlameGraph } from "../flamegraph.js";
import { rootFrame } from "../frames.js";
import { swatch } from "../palette.js";
import { queryString } from "../server.js";
import { choose, chosen, chosenList, chosenRange, linkTo, rangeChanges } from "../state.js";
import { aboutFunction } from "../table.js";
import { count, period, quantity, rate } from "../units.js";

/** @import { Side } from "../comparison.js" */
/** @import { Context, Panel, View } from "../context.js" */
/** @import { Frame } from "../frames.js" */

// A frame stays grey while its change is within this many standard deviations of sampling noise.
const DEVIATIONS = 3;
const ROUGH =
  "This file tests each function against sampling noise alone, so more load shows as growth." +
  " ebpfprof diff also allows for that, and for a machine's drift.";

/** @type {(a: number, b: number) => string} */
function change(a, b) {
  if (a <= b * 1e-9) return "new";
  if (b <= a * 1e-9) return "gone";
  return `${b < a ? "−" : "+"}${count(Math.abs(100 * (b / a - 1)), 1)}%`;
}

/** @type {(compared: Comparison) => (frame: Frame) => string} */
function changeColours(compared) {
  const [same, more, less] = ["frame-neutral", "frame-more", "frame-less"].map(themed);
  return ({ total, before }) => {
    const deviations = compared.deviations(before, total - before);
    if (Math.abs(deviations) <= DEVIATIONS) return same;
    const strength = Math.min(0.4 + Math.abs(total - 2 * before) / total, 1);
    return `hsl(${deviations > 0 ? more : less} / ${strength})`;
  };
}

/** @type {(compared: Comparison, cost: (weight: number) => string) => HTMLElement[]} */
function changeItems(compared, cost) {
  const items = compared.changes().map(({ function: text, caller, with_callees, a, b }) => {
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
  const { verdict, remarks = [ROUGH] } = compared.diff;
  const caveats = (verdict?.caveats ?? []).map((text) => h("li", { className: "notice" }, text));
  return [...items, ...caveats, ...remarks.map(remark)];
}

/** @type {(side: Side) => string} */
const describe = ({ file, from = 0, seconds }) =>
  `${file} (${period({ from, to: from + seconds })})`;

/** @param {"a" | "b"} side */
function operationsBox(side) {
  const [name, label] = [`${side}_ops`, side.toUpperCase()];
  const ariaLabel = `Operations in ${label}`;
  const element = h("input", { type: "number", min: "1", placeholder: `in ${label}`, ariaLabel });
  element.onchange = () => choose({ [name]: element.value });
  const sync = () => document.activeElement !== element && (element.value = chosen(name));
  return { element, sync };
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
  const [sides, changes] = [div("toolbar"), h("ul", { className: "findings" })];
  const search = searchBox("Search functions  /");
  const boxes = [operationsBox("a"), operationsBox("b")];
  const operations = div(
    "toolbar",
    span("muted", "Operations"),
    ...boxes.map((box) => box.element),
  );
  const forgetA = () => choose({ ...rangeChanges("a_", null), diff_zoom: [] });
  const chooseAgain = button("Choose A again", forgetA);
  const keys = div(
    "legend",
    span("key", swatch("more"), "Dearer in B"),
    span("key", swatch("less"), "Cheaper"),
    span("key", swatch(""), "Within the noise"),
  );
  const graphCard = div("card stack", div("toolbar", search.element, keys), graph.element);
  const listCard = div(
    "stack",
    div("card", sides, operations),
    card("Changes beyond the noise", changes),
  );

  return {
    element: div("split graph-first", graphCard, listCard),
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
        a_ops: chosen("a_ops"),
        b_ops: chosen("b_ops"),
        interpreter: chosen("interpreter"),
      };
      const { answers } = context;
      const ask = async () => new Comparison(await answers.ask("diff", query), profile.level);
      const compared = await answers.remember(`diff?${queryString(query)}`, ask);
      const { a, b } = compared.diff;
      /** @param {number} weight */
      const cost = (weight) =>
        b.ops || profile.level ? quantity(weight, profile.unit) : rate(weight, profile);
      /** @type {(frame: Frame) => string} */
      const figures = ({ total, before }) =>
        `${cost(before)} → ${cost(Math.max(total - before, 0))} (${change(before, total - before)})`;

      return () => {
        if (compared.tree.weight <= 0)
          return emptyState("Neither A nor B has any data", button("Start again", forgetA));
        const root = rootFrame(compared.tree, false);
        fill(
          sides,
          div(
            "headline",
            h("strong", {}, figures(root)),
            span("muted", b.ops ? "per operation" : ""),
          ),
          span("", h("strong", {}, "A "), rangeA ? period(rangeA) : describe(a)),
          span("", h("strong", {}, "B "), rangeA && selection ? period(selection) : describe(b)),
          rangeA && chooseAgain,
        );
        for (const control of [search, ...boxes]) control.sync();
        operations.hidden = Boolean(summary.extract);
        fill(changes, ...changeItems(compared, cost));
        graph.show({
          root,
          zoom: chosenList("diff_zoom"),
          matches: compared.tree.matches(chosen("search")),
          search: chosen("search"),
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
