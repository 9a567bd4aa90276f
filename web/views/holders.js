// What a snapshot says of each process: the parts of its memory, and its holders as a tree.

import { div, h, span } from "#web/dom.js";
import { link } from "#web/table.js";
import { count, percent, quantity } from "#web/units.js";

/** @type {Record<string, string>} */
const UNHELD = { lost: "Lost: nothing points to these", garbage: "Garbage, not yet collected" };
const MOST_OPEN_ROOTS = 40;

/** The branches that the user has opened stay open when a live page is drawn again. */
const opened = new Set();

/** @type {(size: number, whole: number, name: string, remark?: string) => HTMLElement[]} */
function row(size, whole, name, remark = "") {
  const share = span("share", percent(size, whole));
  share.style.setProperty("--share", `${Math.min((100 * size) / whole, 100)}%`);
  return [
    span("weighed", quantity(size, "bytes"), share),
    span("name", name),
    span("muted", remark),
  ];
}

/** @type {(node: Api.HolderNode, process: Api.MemoryContents) => HTMLElement} */
function branch(node, process) {
  const objects = `${count(node.objects)} ${node.objects === 1 ? "object" : "objects"}`;
  const remark = node.type ? `${objects}, such as ${node.type}` : objects;
  const cells = row(node.bytes, process.rss_bytes, UNHELD[node.fate] ?? node.held_by, remark);
  if (!node.below.length) return div("holder", ...cells);
  const key = `${process.pid} ${node.held_by}`;
  const element = h(
    "details",
    { open: opened.has(key), ontoggle: () => opened[element.open ? "add" : "delete"](key) },
    h("summary", { className: "holder" }, ...cells),
    ...node.below.map((child) => branch(child, process)),
  );
  return element;
}

/** @type {(held: Api.HeldMemory) => HTMLElement} */
export function holdersOf({ contents, parts, advice }) {
  const { name, pid, rss_bytes, holder_tree, problems } = contents;
  const roots = holder_tree.slice(0, MOST_OPEN_ROOTS).map((node) => branch(node, contents));
  const graph = link("Flame graph", { view: "flame", profile: "held_space", pid });
  const title = `${name} ${pid}, with ${quantity(rss_bytes, "bytes")} resident`;
  return div(
    "holders",
    div("detail", span("name", title), span("figures"), roots.length > 0 && graph),
    ...parts.map(([part, size]) => div("holder", ...row(size, rss_bytes, part))),
    ...[...advice, ...problems].map((sentence) => h("p", { className: "detail" }, sentence)),
    roots.length > 0 && h("h3", {}, "Held by"),
    ...roots,
  );
}
