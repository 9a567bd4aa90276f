// A table that sorts by any column, and keeps its order in the URL.

import { button, div, fill, h, printable, span } from "#web/dom.js";
import { swatch } from "#web/palette.js";
import { choose, chosen, linkTo } from "#web/state.js";
import { count, percent, quantity } from "#web/units.js";

const PAGE = 100;

export class Table {
  element = div("table");
  #limit = PAGE;

  /**
   * @param {string} stateName
   * @param {string} defaultOrder a column's title, after a minus for the largest first
   */
  constructor(stateName, defaultOrder) {
    this.stateName = stateName;
    this.defaultOrder = defaultOrder;
  }

  /**
   * @template Row
   * @param {Column<Row>[]} columns
   * @param {Row[]} rows
   * @param {(row: Row) => boolean} isCurrent
   */
  show(columns, rows, isCurrent = () => false) {
    const order = chosen(this.stateName) || this.defaultOrder;
    const sign = order.startsWith("-") ? -1 : 1;
    const sorting = columns.find((column) => column.title === order.replace(/^-/, ""));
    const keyed = rows.map((row) => ({ row, key: sorting?.value?.(row) ?? 0 }));
    keyed.sort((a, b) => (a.key < b.key ? -sign : a.key > b.key ? sign : 0));

    const heads = columns.map((column) => {
      const { title, style, value } = column;
      const descend = column === sorting ? sign > 0 : style === "weight" || style === "number";
      const sort = () => choose({ [this.stateName]: descend ? `-${title}` : title });
      const ariaSort = column === sorting ? (sign > 0 ? "ascending" : "descending") : null;
      return h("th", { className: style, ariaSort }, value ? button(title, sort) : title);
    });
    const lines = keyed.slice(0, this.#limit).map(({ row }) => {
      const cells = columns.map(({ style, cell, value }) => {
        return h("td", { className: style }, cell ? cell(row) : String(value?.(row)));
      });
      return h("tr", { className: isCurrent(row) ? "current" : "" }, ...cells);
    });
    const showMore = () => {
      this.#limit *= 5;
      this.show(columns, rows, isCurrent);
    };
    const hidden = rows.length - lines.length;
    return fill(
      this.element,
      h("table", {}, h("thead", {}, h("tr", {}, ...heads)), h("tbody", {}, ...lines)),
      hidden > 0 && div("more", button("Show more", showMore), `${count(hidden)} not shown`),
    );
  }
}

/** @type {<Row>(title: string, value: (row: Row) => number, format?: (value: number) => Child) => Column<Row>} */
export function numberColumn(title, value, format = String) {
  return { title, style: "number", value, cell: (row) => format(value(row)) };
}

/**
 * A weight, and its share of the whole as a number and a bar.
 * @type {<Row>(title: string, value: (row: Row) => number, whole: number, unit: string) => Column<Row>}
 */
export function weightColumn(title, value, whole, unit) {
  const weighed = (/** @type {number} */ weight) => {
    const share = span("share", percent(weight, whole));
    share.style.setProperty("--share", `${(100 * weight) / whole}%`);
    return span("weighed", quantity(weight, unit), share);
  };
  return { ...numberColumn(title, value, weighed), style: "weight" };
}

/** @type {(text: string, changes: Changes, icon?: Child) => HTMLElement} */
export const link = (text, changes, icon) =>
  h("a", { href: linkTo(changes), title: printable(text) }, icon, text);

/**
 * Leads to a function's callers, callees and lines.
 * @param {string} key or the function's name
 * @param {string | null} [file] tells functions of that name apart
 * @returns {Changes}
 */
export function aboutFunction(key, file) {
  return { view: "functions", fn: file ? `${key}@${file}` : key, callers: [], callees: [] };
}

/** @type {(whole: number, unit: string) => Column<Func>[]} */
export const functionColumns = (whole, unit) => [
  weightColumn("Self", (func) => func.self, whole, unit),
  weightColumn("Total", (func) => func.total, whole, unit),
  {
    title: "Function",
    style: "name",
    value: (func) => func.name,
    cell: (func) => link(func.name, aboutFunction(func.key), swatch(func.kind)),
  },
  { title: "Module", style: "text", value: (func) => func.module },
];
