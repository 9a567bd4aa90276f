// What leaks, who holds the memory, what the blocks are like, and who allocates and frees.

import { choices } from "#web/controls.js";
import { div, emptyState, fill, h, span } from "#web/dom.js";
import { collectorOff } from "#web/empty.js";
import { chosen } from "#web/state.js";
import { Table, aboutFunction, link, numberColumn } from "#web/table.js";
import { capitalized, count, covered, percent, place, quantity, sum } from "#web/units.js";
import { holdersOf } from "#web/views/holders.js";

/** @typedef {Api.Table["rows"][number]} Row */

const MOST_CALLERS = 4;
const HOLDERS = "Holders";
const NO_VERDICTS = "This export holds no leak verdicts for these filters.";

/** @type {(site: Api.HeapSite | Api.LeakVerdict) => string} */
const keyOf = (site) => `${site.pid} ${place(site)}`;

/** @type {(leak: Api.LeakVerdict) => string} */
const holderOf = (leak) => leak.held_by ?? (leak.reachable === false ? "nothing: it is lost" : "");

/** @type {(leak: Api.LeakVerdict) => string} A line may allocate for several holders. */
const leakKey = (leak) => `${keyOf(leak)} ${holderOf(leak)}`.trimEnd();

/** @type {(leak: Api.LeakVerdict) => string} */
const siteText = (leak) => (leak.function ? place(leak) : (leak.type ?? `The ${leak.heap} heap`));

/** @type {(text: string, profile: string) => Changes} From such as `check_auth svc.c:14`. */
function aboutSite(text, profile) {
  const [, name = text, file] = text.match(/^(.*) (\S+):\d+$/) ?? [];
  // A site may lie in an interpreter.
  return { ...aboutFunction(name, file), profile, interpreter: 1 };
}

/** @type {(one: Api.LeakVerdict, other: Api.LeakVerdict) => number} */
const worstFirst = (one, other) =>
  (other.bytes_per_second ?? 0) - (one.bytes_per_second ?? 0) || other.live_bytes - one.live_bytes;

/** @param {number} rate */
const growthText = (rate) => (rate ? `+${quantity(rate, "bytes")}/s` : "");

/** @type {Column<Api.LeakVerdict>} */
const HELD_BY = { title: "Held by", style: "name", value: holderOf };

/** @type {(sign: string, several: boolean, held: boolean) => Column<Api.LeakVerdict>[]} */
const leakColumns = (sign, several, held) => [
  {
    title: "Verdict",
    style: "text",
    value: (leak) => leak.verdict,
    cell: (leak) => span(`verdict ${leak.verdict}`, leak.verdict),
  },
  numberColumn("Growth", (leak) => leak.bytes_per_second ?? 0, growthText),
  numberColumn(
    "Live",
    (leak) => leak.live_bytes,
    (size) => (size && !held ? sign : "") + quantity(size, "bytes"),
  ),
  {
    title: "Site",
    style: "name",
    value: siteText,
    cell: (leak) => link(siteText(leak), { site: leakKey(leak), caller: null }),
  },
  ...(held ? [HELD_BY] : []),
  ...(several ? [numberColumn("PID", (/** @type {Api.LeakVerdict} */ leak) => leak.pid)] : []),
];

/** @type {(value: number, unit: string) => string} Sizes are counted in powers of two. */
function bound(value, unit) {
  const power = Math.min(Math.floor(Math.log2(value) / 10), 3);
  if (unit !== "bytes" || power < 1) return quantity(value, unit);
  return `${count(value / 1024 ** power)} ${"KMG"[power - 1]}iB`;
}

/** @type {(title: string, buckets: Api.Bucket[], unit: string) => HTMLElement} */
function histogram(title, buckets, unit) {
  const whole = sum(buckets.map(({ blocks }) => blocks));
  const rows = buckets.flatMap(({ below, blocks }) => {
    const bar = span("bar");
    bar.style.width = `${(100 * blocks) / whole}%`;
    bar.title = `${count(blocks)} blocks`;
    return [span("", `< ${bound(below, unit)}`), bar, span("muted", percent(blocks, whole))];
  });
  const body = whole ? div("buckets", ...rows) : span("muted", "None was seen.");
  return div("histogram", h("h3", {}, title), body);
}

/** @type {(leak: Api.LeakVerdict, site: Api.HeapSite | undefined, windowed: boolean) => Child[]} */
function siteDetail(leak, site, windowed) {
  const path = [leak.method, ...[...leak.wrappers].reverse(), leak.function];
  const unknown = leak.verdict === "growing" && leak.reachable === null;
  const caveat = unknown ? " A cache that is still filling looks the same." : "";
  // Blocks that were left unwatched are no longer in the profile of live bytes.
  const profile = leak.live_bytes && !site?.left_bytes ? "inuse_space" : "alloc_space";
  const more = link("Lines and callers", { ...aboutSite(place(leak), profile), pid: leak.pid });
  const title = windowed ? "Lifetimes within a window" : "Lifetimes of freed blocks";
  const lifetimes = histogram(title, site?.lifetimes_ns ?? [], "nanoseconds");
  const sentences = [
    holderOf(leak) && `${leak.type ?? "It"} is held by ${holderOf(leak)}.`,
    leak.stored_in.length > 0 && `Stored in ${leak.stored_in.slice(0, MOST_CALLERS).join(" ← ")}.`,
    leak.candidates.length > 0 && `Perhaps allocated in ${leak.candidates.join(" or ")}.`,
  ];
  const chain = [...path, ...leak.callers.slice(0, MOST_CALLERS)].filter(Boolean).join(" ← ");
  const sizes = histogram("Sizes", site?.sizes ?? [], "bytes");
  return [
    div("detail", span("name", siteText(leak)), span("figures"), leak.method && more),
    h("p", {}, span(`verdict ${leak.verdict}`, leak.verdict), ` ${leak.evidence}.${caveat}`),
    ...sentences.map((sentence) => sentence && h("p", {}, sentence)),
    h("p", { className: "muted" }, chain),
    leak.method && div("histograms", sizes, lifetimes),
  ];
}

/** @type {(value: string | number | null, unit: string) => string} */
function format(value, unit) {
  if (typeof value !== "number" || unit === "id") return String(value ?? "-");
  return unit === "share" ? percent(value, 1) : quantity(value, unit);
}

/** @param {string} text */
const callerLink = (text) =>
  text.startsWith("[") ? text : link(text, aboutSite(text, "alloc_space"));

/** @type {(table: Api.Table) => Column<Row>[]} */
const tableColumns = ({ title: table, columns }) =>
  columns.map(({ key, title, unit }, index) => ({
    title: title[0] + title.slice(1).toLowerCase(),
    style: unit !== "name" ? "number" : key === "method" ? "text" : "name",
    value: (row) => row[index] ?? -1,
    cell: (row) =>
      key === "caller" && table !== "Frees"
        ? callerLink(String(row[index]))
        : format(row[index], unit),
  }));

/** @type {(table: Api.Table, row: Row, key: string) => Row[number] | undefined} */
const cellOf = (table, row, key) => row[table.columns.findIndex((column) => column.key === key)];

/** @type {(table: Api.Table, caller: string) => Child[]} It has a row for each allocator function. */
function callerDetail(table, caller) {
  const allocated = (/** @type {Row} */ row) => Number(cellOf(table, row, "alloc_bytes"));
  const own = table.rows.filter((row) => cellOf(table, row, "caller") === caller);
  const bytes = sum(own.map(allocated));
  if (!bytes) return [];
  const share = percent(bytes, allocated(table.total ?? []));
  return [
    span("name", caller),
    span("figures", `${quantity(bytes, "bytes")}, ${share} of the allocated bytes`),
  ];
}

const verdicts = new Table("leak_sort", "-Growth");
const figures = new Table("heap_sort", "");
const [detail, toolbar, note] = [div("card site"), div("toolbar"), div("note muted")];
const [share, leaksTitle] = [div("detail"), h("h2")];
const tablesCard = div("card stack", toolbar, share, figures.element, note);
const leaksCard = h("section", { className: "card" }, leaksTitle, verdicts.element);
export const element = div("memory", leaksCard, detail, tablesCard);

/** @param {Context} context */
export async function load(context) {
  const { selection, filters } = context;
  const { pid, thread } = filters;
  const [answer, selected] = await Promise.all([
    context.get("memory", { pid }),
    selection || thread ? context.get("growth", context.scope) : null,
  ]);
  // A filtered export has only the events, from which it sums this table.
  const growth = selected ?? (answer ? null : await context.get("growth", { pid }));
  return () => {
    const profile = context.summary.profiles.find(({ name }) => name === "inuse_space");
    const { heap, leaks = [], tables = [], held = [], nothing } = answer ?? {};
    if (profile && !profile.collected && !held.length) return collectorOff(profile);
    const extent = answer ?? context.summary;
    if (nothing) return emptyState(...nothing);
    const rows = [...leaks].sort(worstFirst);
    const caller = chosen("caller");
    const leak =
      rows.find((row) => [leakKey(row), keyOf(row)].includes(chosen("site"))) ??
      rows.find((row) => place(row) === caller) ??
      rows[0];
    const several = rows.some((row) => row.pid !== leak.pid);
    const sign = heap?.lower_bound ? "≥ " : heap?.estimate ? "≈ " : "";
    fill(leaksTitle, `Leak verdicts, for the ${covered(extent)}`);
    verdicts.show(leakColumns(sign, several, rows.some(holderOf)), rows, (row) => row === leak);
    const site = leak && heap?.sites.find((other) => keyOf(other) === keyOf(leak));
    if (leak) fill(detail, ...siteDetail(leak, site, heap?.mode === "windowed"));
    else fill(detail, span("muted", answer ? "There is no verdict." : NO_VERDICTS));

    const offered = growth && tables.length + Number(!answer) ? [growth, ...tables] : tables;
    const titles = offered.map(({ title }) => title);
    if (held.length) titles.splice(offered[0] === growth || caller ? 1 : 0, 0, HOLDERS);
    const current = titles.includes(chosen("table")) ? chosen("table") : titles[0];
    const switches = choices(titles, current, (to) => ({ table: to, heap_sort: null }));
    const table = offered.find(({ title }) => title === current);
    if (!table) {
      fill(toolbar, switches, span("muted", "In the last snapshot"));
      fill(tablesCard, toolbar, div("table", ...held.map(holdersOf)));
      return;
    }
    if (!tablesCard.contains(note)) fill(tablesCard, toolbar, share, figures.element, note);
    const columns = tableColumns(table);
    const total = table.total ?? [];
    const totals = columns
      .filter((_, index) => typeof total[index] === "number")
      .map(({ title, cell }) => `${title.toLowerCase()} ${cell?.(total)}`);
    const whole = capitalized(covered(extent)) + (thread ? ", all threads" : "");
    const scope = table === growth ? "In the selection" : whole;
    fill(toolbar, switches, span("muted", `${scope}: ${totals.join(", ") || "not observed"}`));
    fill(share, ...callerDetail(table, caller)).hidden = !share.hasChildNodes();
    figures.show(columns, table.rows, (row) => cellOf(table, row, "caller") === caller);
    const accuracy = tables[0]?.note ?? context.summary.extract?.heap_note;
    fill(note, table === growth ? `${table.note} ${accuracy}` : table.note);
  };
}
