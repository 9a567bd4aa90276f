// A differential flame graph: the selected time (B) against another range or recording (A).

import { Comparison } from "#web/comparison.js";
import { follow, searchBox } from "#web/controls.js";
import { button, card, div, emptyState, fill, h, remark, span } from "#web/dom.js";
import { FlameGraph } from "#web/flamegraph.js";
import { rootFrame } from "#web/frames.js";
import { swatch, themed } from "#web/palette.js";
import { choose, chosen, chosenRange, linkTo, queryString, rangeChanges } from "#web/state.js";
import { aboutFunction } from "#web/table.js";
import { count, period, quantity, rate } from "#web/units.js";

/** @type {(a: number, b: number) => string} */
function change(a, b) {
  if (a <= b * 1e-9) return "new";
  if (b <= a * 1e-9) return "gone";
  return `${b < a ? "−" : "+"}${count(Math.abs(100 * (b / a - 1)), 1)}%`;
}

/** @type {(compared: Comparison) => (frame: Frame) => string} */
function changeColours(compared) {
  const [same, more, less] = ["frame-neutral", "frame-more", "frame-less"].map(themed);
  return (frame) => {
    const { listed, share } = compared.changeOf(frame);
    if (!share) return same;
    return `hsl(${share > 0 ? more : less} / ${listed ? 1 : 0.15 + 0.35 * Math.abs(share)})`;
  };
}

/** @type {(compared: Comparison, cost: (weight: number) => string) => HTMLElement[]} */
function changeItems({ diff: { verdict, remarks } }, cost) {
  const items = verdict.findings.map((found) => {
    const { a, b, caller, with_callees, without, against_rest } = found;
    const name = found.function.replace(/_\[k\]$/, "");
    const what = [
      `${cost(a)} → ${cost(b)}`,
      b && against_rest && `${change(1, 1 + against_rest)} against the rest`,
      with_callees && `with its ${without.length ? "other " : ""}callees`,
      caller && `called from ${caller}`,
    ];
    const title = h("strong", {}, `${name} ${change(a, b)}`);
    const detail = div("muted", what.filter(Boolean).join(", "));
    const anchor = h("a", { href: linkTo(aboutFunction(name)) }, title, detail);
    return h("li", { className: found.growth > 0 ? "problem" : "" }, anchor);
  });
  if (!items.length) items.push(h("li", {}, "No change beyond the noise."));
  const caveats = verdict.caveats.map((text) => h("li", { className: "notice" }, text));
  return [...items, ...caveats, ...remarks.map(remark)];
}

/** @type {(side: Api.DiffSide) => string} */
const describe = (side) => (side.file ? `${side.file} (${period(side)})` : period(side));

/** @type {(diff: Api.Diff, profile: Api.ProfileInfo) => string[]} Why there is nothing to compare, if so. */
function lacks({ a, b, verdict }, { title }) {
  return [a, b].flatMap((side, at) => {
    if ([verdict.samples_a, verdict.samples_b][at]) return [];
    const name = `${"AB"[at]}, ${describe(side)}`;
    if (side.seconds) return [`${name}, has no samples of “${title}” for these filters.`];
    return [`“${title}” was not recorded in ${name}.`];
  });
}

/** @type {(context: Context) => Query | null} The comparison that the URL asks for, if any. */
export function comparisonQuery({ summary, filters, selection, whole }) {
  const rangeA = chosenRange("a_", whole);
  if (rangeA ? !selection : !summary.has_baseline) return null;
  return {
    ...filters,
    a_from: rangeA?.from,
    a_to: rangeA?.to,
    a_ops: chosen("a_ops"),
    b_ops: chosen("b_ops"),
    interpreter: chosen("interpreter"),
  };
}

/** @param {string} side "a" or "b" */
function operationsBox(side) {
  const [name, label] = [`${side}_ops`, side.toUpperCase()];
  const ariaLabel = `Operations in ${label}`;
  const element = h("input", { type: "number", min: "1", placeholder: `in ${label}`, ariaLabel });
  element.onchange = () => choose({ [name]: element.value });
  follow(name, (value) => (element.value = value));
  return element;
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
    "Drag over the timeline and make that range A. Then drag over another range, B.",
    div(
      "toolbar",
      selection && button(`Make ${period(selection)} A`, () => choose(takeSelection)),
      button("Compare the first half with the second", () => choose(halves)),
    ),
    "To compare two recordings:",
    h("code", {}, "ebpfprof serve NEW --baseline OLD"),
  );
}

const graph = new FlameGraph("Differential flame graph", "diff_zoom");
const [sides, changes] = [div("toolbar"), h("ul", { className: "findings" })];
const search = searchBox("Search functions  /");
const operations = div("toolbar", span("muted", "Operations"), ...["a", "b"].map(operationsBox));
const forgetA = () => choose({ ...rangeChanges("a_", null), diff_zoom: [] });
const chooseAgain = button("Choose A again", forgetA);
const keys = div(
  "legend",
  span("key", swatch("frame-more"), "Dearer in B"),
  span("key", swatch("frame-less"), "Cheaper"),
  span("key", swatch("none"), "No change beyond the noise"),
);
const graphCard = div("card stack", div("toolbar", search, keys), graph.element);
const listCard = card("Changes beyond the noise", changes);
const summaryAndList = div("stack", div("card", sides, operations), listCard);
export const element = div("split graph-first", graphCard, summaryAndList);

/** @param {Context} context */
export async function load(context) {
  const { summary, profile, selection } = context;
  const rangeA = chosenRange("a_", context.whole);
  const query = comparisonQuery(context);
  if (!query) {
    if (!rangeA) return () => howToCompare(context);
    const next = `A is ${period(rangeA)}. Now drag over the timeline to choose B.`;
    return () => emptyState("Choose the second range", next, button("Start again", forgetA));
  }
  const { cache } = context;
  const ask = async () => new Comparison(await cache.ask("diff", query), profile.level);
  const compared = await cache.memoize(`diff?${queryString(query)}`, ask);
  const { a, b } = compared.diff;
  /** @param {number} weight */
  const cost = (weight) =>
    b.ops || profile.level ? quantity(weight, profile.unit) : rate(weight, profile);
  /** @type {(frame: Frame) => string} */
  const figures = ({ total, before }) =>
    `${cost(before)} → ${cost(Math.max(total - before, 0))} (${change(before, total - before)})`;

  return () => {
    const reasons = lacks(compared.diff, profile);
    if (reasons.length) {
      const again = rangeA && button("Start again", forgetA);
      return emptyState("There is nothing to compare", ...reasons, again);
    }
    const root = rootFrame(compared.tree, false);
    const per = b.ops ? "per operation" : "";
    fill(
      sides,
      div("headline", h("strong", {}, figures(root)), span("muted", per)),
      span("", h("strong", {}, "A "), rangeA ? period(rangeA) : describe(a)),
      span("", h("strong", {}, "B "), rangeA && selection ? period(selection) : describe(b)),
      rangeA && chooseAgain,
    );
    operations.hidden = Boolean(summary.extract);
    fill(changes, ...changeItems(compared, cost));
    const matches = compared.tree.matches(chosen("search"));
    graph.show({ root, figures, matches, colour: changeColours(compared) });
  };
}
