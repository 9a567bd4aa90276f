// The flame graph, with search and the figures of the frame that is zoomed to.

import { checkbox, interpreterSwitch, searchBox } from "#web/controls.js";
import { div, fill, span } from "#web/dom.js";
import { nothingSelected } from "#web/empty.js";
import { FlameGraph, weightFigures } from "#web/flamegraph.js";
import { rootFrame } from "#web/frames.js";
import { legend, swatch } from "#web/palette.js";
import { chosen, chosenList } from "#web/state.js";
import { aboutFunction, link } from "#web/table.js";
import { isCode } from "#web/tree.js";
import { counted, percent } from "#web/units.js";

/** @returns {Panel} */
export function flamePanel() {
  const graph = new FlameGraph("Flame graph", "zoom");
  const search = searchBox("Search functions  /");
  const inverted = checkbox("Inverted", "inverted", { zoom: [] });
  const interpreter = interpreterSwitch();
  const [matched, keys, detail] = [span("matched"), div("legend"), div("detail")];
  const toolbar = div("toolbar", search, inverted, interpreter, matched, keys);

  return {
    element: div("card stack", toolbar, graph.element, detail),
    async load(context) {
      const tree = await context.tree();
      return () => {
        if (tree.weight <= 0) return nothingSelected(context);
        interpreter.hidden = !context.summary.has_interpreter;
        fill(keys, ...legend(tree.functions));

        const matches = tree.matches(chosen("search"));
        const found = matches ? tree.functions.filter((f) => f.total && matches[f.id]).length : 0;
        const share = matches && percent(tree.weightUnder(matches), tree.weight);
        fill(matched, share && `${share} matched, in ${counted(found, "function")}`);

        const root = rootFrame(tree, Boolean(chosen("inverted")));
        const zoom = chosenList("zoom");
        const figures = weightFigures(context.profile.unit);
        const focus = root.follow(zoom);
        const { func } = focus;
        fill(
          detail,
          span("name", swatch(func.kind), func.name),
          span("figures", figures(focus)),
          isCode(func) && link("Callers, callees and lines", aboutFunction(func.key)),
          zoom.length ? link("Reset zoom", { zoom: [] }) : span("muted", "Click a frame to zoom"),
        );
        graph.show({ root, figures, matches });
      };
    },
  };
}
