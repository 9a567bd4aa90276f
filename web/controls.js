// Controls that several views share. Each shows a part of the state, and changes it.

import { button, div, h } from "#web/dom.js";
import { choose, chosen, toggle } from "#web/state.js";

/** @param {string} placeholder */
export function searchBox(placeholder) {
  const element = h("input", {
    type: "search",
    placeholder,
    ariaLabel: "Search",
    spellcheck: false,
  });
  element.oninput = () => choose({ search: element.value }, { replace: true });
  return { element, sync: () => void (element.value = chosen("search")) };
}

/**
 * @param {string} text
 * @param {string} name in the state
 * @param {Changes} changes that go with it
 */
export function checkbox(text, name, changes = {}) {
  const input = h("input", { type: "checkbox", onchange: () => toggle(name, changes) });
  return {
    element: h("label", { className: "check" }, input, text),
    sync: (shown = true) => {
      input.checked = Boolean(chosen(name));
      /** @type {HTMLElement} */ (input.parentElement).hidden = !shown;
    },
  };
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
