// Shortcuts that work in every view, and the sheet that lists them.

import { h, showDialog } from "#web/dom.js";
import { choose, chosen, toggle } from "#web/state.js";

const SHORTCUTS = [
  ["1 2 3 …", "Switch views"],
  ["/", "Search: part of a name, or /a regular expression/"],
  ["I", "Invert the flame graph"],
  ["↑ ↓ ← →", "In a flame graph, move between frames"],
  ["Enter", "Zoom to that frame"],
  ["← →", "On the timeline, move the range; with Shift, resize it"],
  ["Esc", "Clear the search, then the zoom, the range, the thread and the process"],
  ["P", "Pause live updates"],
  ["T", "Light or dark"],
  ["?", "This list"],
];

export function showKeys() {
  const entries = SHORTCUTS.flatMap(([keys, does]) => [h("dt", {}, keys), h("dd", {}, does)]);
  showDialog("Keyboard shortcuts", h("dl", {}, ...entries));
}

export function switchTheme() {
  choose({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" });
}

function stepBack() {
  const groups = [["search"], ["zoom", "diff_zoom"], ["from", "to"], ["thread"], ["pid"]];
  const names = groups.find((group) => group.some(chosen)) ?? [];
  choose(Object.fromEntries(names.map((name) => [name, null])));
}

function startSearch() {
  const focusBox = () => {
    const box = document.querySelector("input[type=search]");
    if (box instanceof HTMLInputElement) box.focus();
    return box;
  };
  if (focusBox()) return;
  addEventListener("drawn", focusBox, { once: true });
  choose({ view: "flame" });
}

/** @param {View[]} views */
export function listenForKeys(views) {
  /** @type {Record<string, () => void>} */
  const actions = {
    ...Object.fromEntries(views.map(({ id }, at) => [at + 1, () => choose({ view: id })])),
    "/": startSearch,
    "?": showKeys,
    i: () => toggle("inverted", { view: "flame", zoom: [] }),
    p: () => toggle("paused"),
    t: switchTheme,
    escape: stepBack,
  };
  addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (document.querySelector("dialog[open]")) return;
    if (target instanceof HTMLSelectElement) return;
    if (target instanceof HTMLInputElement && target.type !== "checkbox") {
      if (key === "Escape" && target.type === "search") choose({ search: null });
      if (key === "Escape" || key === "Enter") target.blur();
    } else if (Object.hasOwn(actions, key.toLowerCase())) {
      event.preventDefault();
      actions[key.toLowerCase()]();
    }
  });
}
