// Garbage collection: the longest pauses and the lines behind them, the heap, and who fills it.

import { choices } from "#web/controls.js";
import { card, div, emptyState, fill, h, notices, span } from "#web/dom.js";
import { chosen, linkTo, rangeChanges } from "#web/state.js";
import { Table, aboutFunction, link, numberColumn, weightColumn } from "#web/table.js";
import { clock, count, counted, covered, largest, percent, period, quantity } from "#web/units.js";

/** @typedef {Api.GenerationFigures} Generation */

const MOSTLY = 0.98;
const ALL_THREADS =
  "The pauses and the heap are those of the whole process. The lines are the chosen thread's.";

/** @type {(ns: number | null) => string} */
const duration = (ns) => (ns ? quantity(ns, "nanoseconds") : "–");

/** @param {Api.GcProcess} process */
function generationTable({ generations }) {
  /** @type {(title: string, key: keyof Generation, format: typeof count) => Column<Generation>} */
  const figure = (title, key, format) => numberColumn(title, (row) => Number(row[key]), format);
  const inSteps = generations.some((row) => row.pauses !== row.count);
  /** @type {Column<Generation>[]} */
  const columns = [
    { title: "Generation", style: "name", value: (row) => `${row.generation} (${row.name})` },
    figure("Count", "count", count),
    ...(inSteps ? [figure("Pauses", "pauses", count)] : []),
    figure("Total", "pause_ns", duration),
    figure("p50", "p50_pause_ns", duration),
    figure("p99", "p99_pause_ns", duration),
    figure("Max", "max_pause_ns", duration),
    figure("Of wall", "wall_share", (share) => percent(share, 1)),
  ];
  return new Table("gc_sort", "Generation").show(columns, generations);
}

/** @type {(pid: number, pause: Api.LongPause) => Changes} Links to this pause's stack. */
function aboutPause(pid, { start_ns, frames }) {
  const from = Math.floor(start_ns / 1e6) / 1e3;
  const [first, range] = [frames.at(0), rangeChanges("", { from, to: from + 0.001 })];
  const view = first?.function ? aboutFunction(first.function, first.file) : { view: "flame" };
  return { ...view, ...range, profile: "gc_pause", pid, thread: null };
}

/** @param {Api.GcProcess} process */
function pauseTable({ pid, longest, generations }) {
  const trigger = (/** @type {Api.LongPause} */ pause) => {
    const [first, ...callers] = pause.frames;
    if (!first) return span("muted", "too short and frequent to get a stack each");
    const chain = callers.map(({ place }) => ` ← ${place}`).join("");
    return span("gc-trigger", link(first.place, aboutPause(pid, pause)), span("muted", chain));
  };
  /** @type {Column<Api.LongPause>[]} */
  const columns = [
    numberColumn("Pause", (p) => p.ns, duration),
    numberColumn("At", (p) => p.start_ns / 1e9, clock),
    { title: "Generation", style: "short", value: (p) => generations[p.generation].name },
    { title: "Triggered in", style: "name", cell: trigger },
  ];
  return div("pauses", new Table("pause_sort", "-Pause").show(columns, longest));
}

/** @type {(series: Api.HeapSeries, x: (ns: number) => number, peak: number, name: string) => Element} */
function steps({ times_ns, bytes }, x, peak, name) {
  const namespace = "http://www.w3.org/2000/svg";
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(namespace, tag));
  const corners = [...bytes].map((size, at) => `H${x(times_ns[at])}V${1 - size / peak}`);
  path.setAttribute("d", bytes.length ? `M${x(times_ns[0])} 1${corners.join("")}H1V1` : "");
  svg.setAttribute("viewBox", "0 0 1 1");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("class", name);
  svg.append(path);
  return svg;
}

/** @type {(process: Api.GcProcess, range: Api.Range) => HTMLElement} */
function chart({ pid, longest, heap }, { from, to }) {
  const x = (/** @type {number} */ ns) => Math.max(ns / 1e9 - from, 0) / (to - from);
  const peak = Math.max(largest(heap.heap_bytes.bytes), largest(heap.live_bytes.bytes));
  const marks = longest.map((pause) => {
    const title = `${duration(pause.ns)} at ${clock(pause.start_ns / 1e9)}`;
    const mark = h("a", { href: linkTo(aboutPause(pid, pause)), title, ariaLabel: title });
    mark.style.left = `${100 * x(pause.start_ns)}%`;
    mark.style.width = `${pause.ns / 1e7 / (to - from)}%`;
    mark.style.height = `${(100 * pause.ns) / longest[0].ns}%`;
    return mark;
  });
  const sizes = peak ? Object.entries(heap).map(([name, s]) => steps(s, x, peak, name)) : [];
  const key = (/** @type {string} */ name, /** @type {string} */ text) =>
    span("key", span(`swatch ${name}`), text);
  const legend = div(
    "legend",
    longest.length > 0 && key("gc-pause", `Longest pauses, up to ${duration(longest[0].ns)}`),
    peak > 0 && key("heap_bytes", `Heap, up to ${quantity(peak, "bytes")}`),
    heap.live_bytes.bytes.length > 0 && key("live_bytes", "Live"),
  );
  const axis = div("gc-axis muted", span("", clock(from)), legend, span("", clock(to)));
  return div("gc-chart", div("gc-plot", ...sizes, ...marks), axis);
}

/** @type {(pid: number, profile: string, total: number, unit: string) => Column<Api.GcLine>[]} */
const siteColumns = (pid, profile, total, unit) => [
  weightColumn("Total", (site) => site.weight, total, unit),
  {
    title: "Line",
    style: "name",
    value: (site) => site.place,
    cell: (site) =>
      site.function
        ? link(site.place, { ...aboutFunction(site.function, site.file), profile, pid })
        : site.place,
  },
];

/** @param {Api.GcProcess} process */
function triggerCard({ pid, triggers: { total, lines } }) {
  const columns = siteColumns(pid, "gc_pause", total, "nanoseconds");
  const table = new Table("trigger_sort", "-Total");
  return total > 0 && card("Pause time, by line", table.show(columns, lines));
}

/** @param {Api.GcProcess} process */
function allocationCards({ pid, allocation: { title, profile, total, lines, classes } }) {
  if (!total) return [];
  const unit = profile === "managed_space" ? "bytes" : "count";
  const columns = siteColumns(pid, profile, total, unit);
  if (lines.some((site) => typeof site.survival === "number")) {
    const share = (/** @type {number} */ value) => (value < 0 ? "–" : percent(value, 1));
    columns.push(numberColumn("Survived overall", (site) => site.survival ?? -1, share));
  }
  /** @type {Column<Api.ClassWeight>[]} */
  const classColumns = [
    weightColumn("Total", (kind) => kind.weight, total, unit),
    { title: "Class", style: "name", value: (kind) => kind.name },
  ];
  return [
    card(`${title}, by line`, new Table("site_sort", "-Total").show(columns, lines)),
    classes.length > 0 &&
      card("By class", new Table("class_sort", "-Total").show(classColumns, classes)),
  ];
}

/** @param {Api.Paused} paused */
function headline({ ns, armed_ns }) {
  if (!armed_ns) return ns ? `Paused ${duration(ns)}` : "Not observed";
  return ns ? `Paused ${percent(Math.min(ns, armed_ns), armed_ns)} of wall time` : "No pause";
}

/** @type {(process: Api.GcProcess, range: Api.Range, when: string, extent: Api.Extent) => HTMLElement} */
function processPanel(process, range, when, extent) {
  const { title, paused, caveat, longest, generations } = process;
  const collected = generations.some((generation) => generation.pauses);
  const { ns, armed_ns } = paused;
  const partly = armed_ns > 0 && armed_ns < MOSTLY * (range.to - range.from) * 1e9;
  const aside = [
    ns > 0 && armed_ns > 0 && duration(ns),
    partly ? `${when}, of which ${duration(armed_ns)} were watched` : when,
    `· ${title}`,
  ];
  const scope = span("muted", aside.filter(Boolean).join(" "));
  const none = h("p", { className: "muted" }, "None of the recording's longest is in this range.");
  return div(
    "gc-process",
    div("card", div("headline", h("strong", {}, headline(paused)), scope), chart(process, range)),
    collected && card(`By generation, in the ${covered(extent)}`, generationTable(process)),
    caveat && notices([caveat]),
    collected && card("Longest pauses", longest.length ? pauseTable(process) : none),
    div("gc-lines", triggerCard(process), ...allocationCards(process)),
  );
}

/** @type {(context: Context) => Promise<string>} The stack's weight may include shorter pauses. */
export async function longestPause(context) {
  const { profile, selection, filters } = context;
  if (profile.name !== "gc_pause" || !selection || filters.thread) return "";
  const answer = await context.get("gc", context.scope);
  const lengths = (answer?.processes ?? []).flatMap(({ longest }) => longest.map(({ ns }) => ns));
  return lengths.length ? `A pause of ${duration(Math.max(...lengths))} began in this range.` : "";
}

export const element = div("gc column");

/** @param {Context} context */
export async function load(context) {
  const answer = await context.get("gc", context.scope);
  return () => {
    if (!answer) return emptyState("This export holds no collections for these filters");
    if (!answer.processes.length) {
      const why = "It needs a runtime that ebpfprof can observe, with its GC probes on.";
      const reason = answer.problems.length ? notices(answer.problems) : why;
      return emptyState("Garbage collection: not observed", reason);
    }
    const { processes, problems } = answer;
    const names = processes.map(({ name }) => name);
    const shown = Math.max(names.indexOf(chosen("runtime")), 0);
    const more = `${counted(answer.more, "process", "processes")} paused less: filter by one.`;
    const switches = choices(names, names[shown], (name) => ({ runtime: name }));
    const { range, selection, summary } = context;
    const partial = selection || range.to - range.from < summary.duration_s;
    const when = partial ? `during ${period(range)}` : `in the ${covered(summary)}`;
    fill(
      element,
      names.length > 1 && div("toolbar", switches, answer.more > 0 && span("muted", more)),
      problems.length > 0 && notices(problems),
      Boolean(context.filters.thread) && notices([ALL_THREADS]),
      processPanel(processes[shown], range, when, answer),
    );
  };
}
