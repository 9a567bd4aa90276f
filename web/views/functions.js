// Every function in a table, and beside it the callers, callees and lines of one.

import { interpreterSwitch, searchBox } from "#web/controls.js";
import { card, div, emptyState, fill, h, printable, span } from "#web/dom.js";
import { nothingSelected } from "#web/empty.js";
import { FlameGraph, weightFigures } from "#web/flamegraph.js";
import { rootFrame } from "#web/frames.js";
import { swatch } from "#web/palette.js";
import { chosen } from "#web/state.js";
import { Table, functionColumns, link, weightColumn } from "#web/table.js";
import { escapeRegExp } from "#web/tree.js";
import { counted, portion } from "#web/units.js";
import { longestPause } from "#web/views/gc.js";

/** @typedef {ReturnType<Tree["lines"]>[number]} Line */

/** @type {(whole: number, unit: string) => Column<Line>[]} */
const lineColumns = (whole, unit) => [
  weightColumn("Self", (line) => line.self, whole, unit),
  weightColumn("Total", (line) => line.total, whole, unit),
  {
    title: "Line",
    style: "name",
    value: ({ file, line }) => `${file}:${String(line).padStart(9)}`,
    cell: ({ file, line }) =>
      h("span", { title: printable(file) }, line ? `${file.split("/").pop()}:${line}` : "unknown"),
  },
];

const graphs = [new FlameGraph("Callers", "callers"), new FlameGraph("Callees", "callees")];
const lines = new Table("line_sort", "-Total");
const [heading, weights] = [div("detail"), div("weights muted")];
const noLines = h("p", { className: "muted" }, "No lines: it has no debug information.");
const detail = div(
  "sandwich",
  div("card lines", heading, weights, lines.element, noLines),
  card("Called from", graphs[0].element),
  card("Calls", graphs[1].element),
);

/** @type {(tree: Tree, func: Func, unit: string, remark: string) => void} */
function showDetail(tree, func, unit, remark) {
  const exactly = `/^${escapeRegExp(func.name)}$/`;
  const find = link("Find in the flame graph", { view: "flame", search: exactly, zoom: [] });
  fill(heading, span("name", swatch(func.kind), func.name), span("figures", func.module), find);
  const part = (/** @type {number} */ weight) => portion(weight, tree.weight, unit);
  const kernel = tree.kernelWeight(func);
  const entered = kernel > 0 && `, in the kernel from here ${part(kernel)}`;
  fill(weights, `Total ${part(func.total)}, self ${part(func.self)}`, entered, `. ${remark}`);
  const costs = tree.lines(func);
  noLines.hidden = costs.some((cost) => cost.line);
  lines.show(lineColumns(tree.weight, unit), costs).hidden = !noLines.hidden;
  for (const graph of graphs) {
    const root = rootFrame(tree, graph.zoomName === "callers", func);
    graph.show({ root, figures: weightFigures(unit) });
  }
}

/** @type {(key: string, context: Context) => HTMLElement} */
function absent(key, { profile, summary }) {
  const folded = summary.has_interpreter && !chosen("interpreter");
  return emptyState(
    `${key.replace(/@[^@]*$/, "")} is not here`,
    `No stack of the profile “${profile.title}” holds it, under these filters.`,
    folded && link("Look among the interpreter's frames", { interpreter: 1 }),
  );
}

const interpreter = interpreterSwitch();
const shown = span("muted");
const table = new Table("sort", "-Self");
const toolbar = div("toolbar", searchBox("Filter functions  /"), interpreter, shown);
export const element = div("split", div("card stack", toolbar, table.element), detail);

/** @param {Context} context */
export async function load(context) {
  const [tree, pause] = await Promise.all([context.tree(), longestPause(context)]);
  return () => {
    if (tree.weight <= 0) return nothingSelected(context);
    const { unit } = context.profile;
    const matches = tree.matches(chosen("search"));
    const all = tree.costs();
    const rows = all.filter((func) => !matches || matches[func.id]);
    const func = chosen("fn") ? tree.find(chosen("fn")) : (rows[0] ?? all[0]);
    interpreter.hidden = !context.summary.has_interpreter;
    fill(shown, counted(rows.length, "function"));
    table.show(functionColumns(tree.weight, unit), rows, (row) => row === func);
    const right = func ? detail : absent(chosen("fn"), context);
    if (element.lastChild !== right) element.lastChild?.replaceWith(right);
    if (func) showDetail(tree, func, unit, pause);
  };
}
