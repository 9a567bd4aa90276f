// Every function in a table, and beside it the callers, callees and lines of one.

import { interpreterSwitch, searchBox } from "#web/controls.js";
import { card, div, emptyState, fill, h, printable, span } from "#web/dom.js";
import { nothingSelected } from "#web/empty.js";
import { FlameGraph, weightFigures } from "#web/flamegraph.js";
import { rootFrame } from "#web/frames.js";
import { swatch } from "#web/palette.js";
import { choose, chosen, chosenList } from "#web/state.js";
import { Table, functionColumns, link, weightColumn } from "#web/table.js";
import { escapeRegExp } from "#web/tree.js";
import { counted, percent, quantity } from "#web/units.js";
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

function functionDetail() {
  const graphs = { callers: new FlameGraph("Callers"), callees: new FlameGraph("Callees") };
  /** @type {Table<Line>} */
  const lines = new Table("line_sort", "-Total");
  const heading = div("detail");
  const noLines = h("p", { className: "muted" }, "No lines: it has no debug information.");
  const weights = div("weights muted");
  const linesCard = div("card lines", heading, weights, lines.element, noLines);
  const [callers, callees] = [
    card("Called from", graphs.callers.element),
    card("Calls", graphs.callees.element),
  ];

  /** @type {(tree: Tree, func: Func, unit: string, remark: string) => void} */
  const show = (tree, func, unit, remark) => {
    const figures = weightFigures(unit);
    fill(
      heading,
      span("name", swatch(func.kind), func.name),
      span("figures", func.module),
      link("Find in the flame graph", {
        view: "flame",
        search: `/^${escapeRegExp(func.name)}$/`,
        zoom: [],
      }),
    );
    /** @type {(weight: number) => string} */
    const part = (weight) => `${quantity(weight, unit)} (${percent(weight, tree.weight)})`;
    const kernel = tree.kernelWeight(func);
    fill(
      weights,
      `Total ${part(func.total)}, self ${part(func.self)}`,
      kernel > 0 && `, in the kernel from here ${part(kernel)}`,
      `. ${remark}`,
    );
    const costs = tree.lines(func);
    lines.show(lineColumns(tree.weight, unit), costs);
    noLines.hidden = costs.some((cost) => cost.line);
    lines.element.hidden = !noLines.hidden;
    for (const [name, graph] of Object.entries(graphs)) {
      graph.show({
        root: rootFrame(tree, name === "callers", func),
        zoom: chosenList(name),
        figures,
        onZoom: (frame) => choose({ [name]: frame.path() }),
      });
    }
  };
  return { element: div("sandwich", linesCard, callers, callees), show };
}

/** @type {(key: string, context: Context) => HTMLElement} */
function absent(key, { profile, summary }) {
  const folded = summary.has_interpreter && !chosen("interpreter");
  return emptyState(
    `${key.replace(/@[^@]*$/, "")} is not here`,
    h("p", {}, `No stack of the profile “${profile.title}” holds it, under these filters.`),
    folded && link("Look among the interpreter's frames", { interpreter: 1 }),
  );
}

/** @returns {Panel} */
export function functionsPanel() {
  const search = searchBox("Filter functions  /");
  const interpreter = interpreterSwitch();
  const shown = span("muted");
  /** @type {Table<Func>} */
  const table = new Table("sort", "-Self");
  const detail = functionDetail();
  const toolbar = div("toolbar", search.element, interpreter.element, shown);
  const element = div("split", div("card stack", toolbar, table.element), detail.element);

  return {
    element,
    async load(context) {
      const [tree, pause] = await Promise.all([context.tree(), longestPause(context)]);
      return () => {
        if (tree.weight <= 0) return nothingSelected(context);
        const { unit } = context.profile;
        const matches = tree.matches(chosen("search"));
        const all = tree.costs();
        const rows = all.filter((func) => !matches || matches[func.id]);
        const func = chosen("fn") ? tree.find(chosen("fn")) : (rows[0] ?? all[0]);
        search.sync();
        interpreter.sync(context.summary.has_interpreter);
        fill(shown, counted(rows.length, "function"));
        table.show(functionColumns(tree.weight, unit), rows, (row) => row === func);
        const right = func ? detail.element : absent(chosen("fn"), context);
        if (element.lastChild !== right) element.lastChild?.replaceWith(right);
        if (func) detail.show(tree, func, unit, pause);
      };
    },
  };
}
