// The answer first: findings in plain words, then the evidence in brief.

import { interpreterSwitch } from "#web/controls.js";
import { card, div, fill, h, notices, remark, span } from "#web/dom.js";
import { nothingSelected } from "#web/empty.js";
import { FlameGraph, weightFigures } from "#web/flamegraph.js";
import { rootFrame } from "#web/frames.js";
import { KINDS, swatch } from "#web/palette.js";
import { chosen, linkTo } from "#web/state.js";
import { Table, functionColumns } from "#web/table.js";
import { covered, intensity, isRate, percent, period, quantity, sum } from "#web/units.js";

const HOTTEST = 10;
const SEVERITIES = ["info", "warning", "problem"];

/** @type {(answer: Api.Findings | null, shown: Api.Extent) => HTMLElement[]} */
function findingItems(answer, shown) {
  if (!answer) return [remark("An export with filters holds no findings.")];
  // If the server has forgotten a paused page's moment, the evidence is in the present.
  const paused = answer.duration_s <= shown.duration_s ? chosen("paused") : null;
  const items = answer.findings.map(({ text, severity, evidence }) => {
    const href = linkTo({ ...evidence, paused, theme: chosen("theme") }, new URLSearchParams());
    return h("li", { className: SEVERITIES[severity] }, h("a", { href }, text));
  });
  return items.length ? items : [remark("Nothing stands out.")];
}

/** @type {(tree: Tree, context: Context) => HTMLElement[]} */
function breakdown(tree, { profile, range, seconds, selection }) {
  const all = tree.functions;
  const kinds = Object.keys(KINDS)
    .map((kind) => ({ kind, weight: sum(all.map((f) => (f.kind === kind ? f.self : 0))) }))
    .filter(({ weight }) => weight > 0)
    .sort((a, b) => b.weight - a.weight);
  const segments = kinds.map(({ kind, weight }) => {
    const segment = swatch(kind);
    segment.style.flexGrow = String((100 * weight) / tree.weight);
    return segment;
  });
  const total = quantity(tree.weight, profile.unit);
  const when = selection ? `during ${period(range)}` : "in all";
  const headline = intensity(tree.weight, seconds, profile);
  const amount = isRate(profile) ? `${total} ${when}` : when;
  const aside = profile.level ? "at the end of the range" : amount;
  const keys = kinds.map(({ kind, weight }) => {
    return span("key", swatch(kind), `${KINDS[kind]} ${percent(weight, tree.weight)}`);
  });
  return [
    div("headline", h("strong", {}, headline), span("muted", aside), div("legend", ...keys)),
    div("segments", ...segments),
  ];
}

const findings = h("ul", { className: "findings" });
const findingsTitle = h("h2", {}, "Findings");
const split = div("breakdown");
const table = new Table("top_sort", "-Self");
const graph = new FlameGraph("Flame graph");
const noticesCard = card("Notices");
const noticesTitle = noticesCard.firstChild;
const tableCard = div("card", table.element);
const interpreter = interpreterSwitch();
const graphCard = div("card", split, interpreter, graph.element);
const findingsCard = h("section", { className: "card" }, findingsTitle, findings);
const column = div("column", findingsCard, tableCard, noticesCard);
export const element = div("overview", column, graphCard);

/** @param {Context} context */
export async function load(context) {
  const tree = await context.tree();
  const found = context.get("findings");
  // They take a query of their own, which the first paint does not wait for.
  if (findings.hasChildNodes()) await found;
  return () => {
    const told = context.summary.notices;
    found.then(
      (answer) => {
        fill(findingsTitle, `Findings in the ${covered(answer ?? context.summary)}`);
        fill(findings, ...findingItems(answer, context.summary));
      },
      (error) => fill(findings, remark(error.message.split("\n")[0])),
    );
    fill(noticesCard, noticesTitle, notices(told)).hidden = !told.length;
    // A program that is stuck has findings, and no CPU time.
    tableCard.hidden = tree.weight <= 0;
    const right = tableCard.hidden ? nothingSelected(context) : graphCard;
    if (element.lastChild !== right) element.lastChild?.replaceWith(right);
    if (tableCard.hidden) return;
    fill(split, ...breakdown(tree, context));
    // Shown while it is on, since it takes self time away from what the findings name.
    interpreter.hidden = !(context.summary.has_interpreter && chosen("interpreter"));
    const { unit } = context.profile;
    table.show(functionColumns(tree.weight, unit), tree.costs().slice(0, HOTTEST));
    graph.show({ root: rootFrame(tree, false), figures: weightFigures(unit) });
  };
}
