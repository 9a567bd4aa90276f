// Controls that several views share. Each shows a part of the state, and changes it.

import { button, div, h } from "#web/dom.js";
import { choose, chosen, toggle } from "#web/state.js";

/** @type {(name: string, show: (value: string) => void) => void} Now, and after each change. */
export function follow(name, show) {
  show(chosen(name));
  addEventListener("hashchange", () => show(chosen(name)));
}

/** @param {string} placeholder */
export function searchBox(placeholder) {
  const box = h("input", { type: "search", placeholder, ariaLabel: "Search", spellcheck: false });
  box.oninput = () => choose({ search: box.value }, { replace: true });
  follow("search", (value) => (box.value = value));
  return box;
}

/**
 * @param {string} text
 * @param {string} name in the state
 * @param {Changes} changes that go with it
 */
export function checkbox(text, name, changes = {}) {
  const input = h("input", { type: "checkbox", onchange: () => toggle(name, changes) });
  follow(name, (value) => (input.checked = Boolean(value)));
  return h("label", { className: "check" }, input, text);
}

export const interpreterSwitch = () => checkbox("Interpreter frames", "interpreter");

/**
 * Buttons of which one is pressed.
 * @type {(titles: string[], current: string, changes: (title: string) => Changes) => HTMLElement}
 */
export function choices(titles, current, changes) {
  const buttons = titles.map((title) => {
    const choice = button(title, () => choose(changes(title)));
    choice.ariaPressed = String(title === current);
    return choice;
  });
  return div("choices", ...buttons);
}
