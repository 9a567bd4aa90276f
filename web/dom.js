// Building elements. Strings only ever become text nodes and attribute values, never markup.

/**
 * Spell out the characters that would hide text or reverse its direction.
 * @param {string} text
 */
export function printable(text) {
  return text.replace(/[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, (character) => {
    return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  });
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "style">>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  return fill(element, ...children);
}

/**
 * Replace an element's children. The keyboard's focus stays on the link or button of that name.
 * @template {HTMLElement} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const present = /** @type {(Node | string)[]} */ (children.filter(Boolean));
  parent.replaceChildren(...present.map((c) => (typeof c === "string" ? printable(c) : c)));
  if (focused && focused !== document.activeElement) {
    const twins = /** @type {NodeListOf<HTMLElement>} */ (parent.querySelectorAll(focused.tagName));
    [...twins].find((t) => t.textContent === focused.textContent)?.focus({ preventScroll: true });
  }
  return parent;
}

/** @type {(className: string, ...children: Child[]) => HTMLDivElement} */
export const div = (className, ...children) => h("div", { className }, ...children);

/** @type {(className: string, ...children: Child[]) => HTMLSpanElement} */
export const span = (className, ...children) => h("span", { className }, ...children);

/** @type {(text: string, onclick: () => void, title?: string) => HTMLButtonElement} */
export const button = (text, onclick, title = "") => h("button", { onclick, title }, text);

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) =>
  h("section", { className: "card" }, h("h2", {}, title), ...children);

/** @type {(title: string, ...children: Child[]) => HTMLElement} A string becomes a paragraph. */
export function emptyState(title, ...children) {
  const blocks = children.map((c) => (c && typeof c === "string" ? h("p", {}, c) : c));
  return div("empty", h("h2", {}, title), ...blocks);
}

/** @param {string} text a quiet item of a list of findings */
export const remark = (text) => h("li", { className: "remark" }, text);

/** @param {string[]} texts what the reader must know before trusting the figures */
export const notices = (texts) =>
  h("ul", { className: "findings" }, ...texts.map((t) => h("li", { className: "notice" }, t)));

/** @type {(title: string, ...children: Child[]) => void} */
export function showDialog(title, ...children) {
  const close = button("Close", () => dialog.close());
  const dialog = h("dialog", { ariaLabel: title }, h("h2", {}, title), ...children, close);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

/** @type {(parent: HTMLElement, element: HTMLElement, draw: () => HTMLElement | void) => void} */
export function showIn(parent, element, draw) {
  if (parent.firstChild !== element) parent.replaceChildren(element);
  const emptyState = draw();
  if (emptyState) parent.replaceChildren(emptyState);
}

const tip = h("div", { className: "tooltip", role: "tooltip", hidden: true });

/** @type {(event: MouseEvent, ...children: Child[]) => void} */
export function showTooltip(event, ...children) {
  document.body.append(fill(tip, ...children));
  tip.hidden = false;
  const below = event.clientY + 18 + tip.offsetHeight < innerHeight;
  const x = Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8), 0);
  const y = below ? event.clientY + 18 : event.clientY - tip.offsetHeight - 10;
  tip.style.translate = `${x}px ${y}px`;
}

export function hideTooltip() {
  tip.hidden = true;
}
