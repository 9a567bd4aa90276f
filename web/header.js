// The page's header, tabs and filter chips, and the footer with the trust line.

import { button, div, fill, h, notices, showDialog, span } from "#web/dom.js";
import { download } from "#web/server.js";
import { choose, chosen, linkTo, rangeChanges, toggle } from "#web/state.js";
import { capitalized, counted, covered, period, quantity } from "#web/units.js";
import { comparisonQuery } from "#web/views/compare.js";

const FORMATS = {
  html: "This dashboard (HTML)",
  svg: "Flame graph (SVG)",
  pprof: "pprof",
  speedscope: "speedscope",
  folded: "Folded stacks",
};

/** @typedef {"live" | "paused" | "stalled" | "gone" | "ended" | "held" | "saved"} Liveness */

const STATUS = {
  live: "Live",
  paused: "Paused",
  stalled: "No new data",
  gone: "Disconnected",
  ended: "Ended",
  held: "Ended while paused",
  saved: "",
};

export class Header {
  #title = div("title");
  #status = button("", () => toggle("paused"), "Pause or go on (P)");
  #profiles = h("select", { ariaLabel: "Profile" });
  #listed = "";
  #tabs = h("nav", { ariaLabel: "Views" });
  #filters = div("filters");
  #export = h("details", { className: "menu" }, h("summary", {}, "Export"));
  /** @type {Context | null} */
  #context = null;
  /** @type {Query | null} The query of the comparison that is on screen. */
  #comparison = null;
  tabs = div("tabs", this.#tabs, this.#filters);
  footer = h("footer");

  /** @param {{theme: () => void, help: () => void, fail: (error: Error) => void}} actions */
  constructor(actions) {
    this.#profiles.onchange = () => choose({ profile: this.#profiles.value, zoom: [] });
    const formats = Object.entries(FORMATS).map(([format, text]) =>
      button(text, () => {
        const query = { ...this.#context?.filters, interpreter: chosen("interpreter") };
        const compared = format === "html" && this.#comparison;
        const asked = compared ? { ...compared, compare: 1 } : query;
        download(format, { ...asked, until: this.#context?.cache.until }).catch(actions.fail);
      }),
    );
    this.#export.append(div("menu-items", ...formats));
    addEventListener("click", ({ target }) => {
      if (target !== this.#export.firstChild) this.#export.open = false;
    });
    this.element = h(
      "header",
      {},
      h("a", { className: "brand", href: "#" }, "ebpfprof"),
      this.#profiles,
      this.#title,
      this.#status,
      this.#export,
      button("Theme", actions.theme, "Light or dark (T)"),
      button("Keys", actions.help, "Keyboard shortcuts (?)"),
    );
  }

  /** @param {Liveness} liveness */
  showStatus(liveness) {
    fill(this.#status, STATUS[liveness]).className = `status ${liveness}`;
    this.#status.hidden = liveness === "saved";
    this.#status.disabled = liveness === "ended";
  }

  /** @type {(context: Context, views: View[], current: View) => void} */
  show(context, views, current) {
    const { summary } = context;
    this.#context = context;
    this.#comparison = current.id === "compare" ? comparisonQuery(context) : null;
    this.#export.hidden = Boolean(summary.extract);
    document.title = `${summary.file} · ebpfprof`;
    const started = new Date(summary.started_unix_s * 1000);
    const about = [
      quantity(summary.duration_s * 1e9, "nanoseconds"),
      summary.host.hostname,
      started.toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
    ];
    fill(this.#title, h("h1", {}, summary.file), span("muted", about.filter(Boolean).join(" · ")));

    const tabs = views.map(({ id, title }) => {
      const ariaCurrent = id === current.id ? "page" : null;
      return h("a", { href: linkTo({ view: id }), ariaCurrent }, title);
    });
    fill(this.#tabs, ...tabs);
    this.#showProfiles(context);
    this.#showFilters(context);
    const showNotices = () => showDialog("Notices", notices(summary.notices));
    fill(
      this.footer,
      span("muted", capitalized(covered(summary))),
      h("span", { className: "trust", title: summary.trust }, summary.trust),
      summary.notices.length > 0 && button(counted(summary.notices.length, "notice"), showNotices),
    );
  }

  /** @param {Context} context */
  #showProfiles({ summary, profile }) {
    // Rebuilding the list would close it while the user has it open.
    const listed = JSON.stringify(summary.profiles);
    if (listed !== this.#listed) {
      this.#listed = listed;
      const options = (/** @type {boolean} */ collected) =>
        summary.profiles
          .filter((one) => one.collected === collected)
          .map((one) => h("option", { value: one.name }, one.title));
      const absent = h("optgroup", { label: "Not recorded" }, ...options(false));
      fill(this.#profiles, ...options(true), absent.hasChildNodes() && absent);
    }
    if (this.#profiles.value !== profile.name) this.#profiles.value = profile.name;
  }

  /** @param {Context} context */
  #showFilters({ summary, selection, window, whole, filters }) {
    /** @type {(text: string, changes: Changes) => HTMLElement} */
    const chip = (text, changes) =>
      h("a", { className: "chip", href: linkTo(changes), title: "Remove this filter" }, text);
    /** @type {(text: string, changes: Changes) => HTMLElement} */
    const action = (text, changes) => h("a", { href: linkTo(changes) }, text);
    const fillsWindow = selection && period(selection) === period(window);
    fill(
      this.#filters,
      whole.to - whole.from < summary.duration_s && span("muted", `Exported: ${period(whole)}`),
      ...(summary.extract?.filters ?? []).map((text) => span("muted", `Exported: ${text}`)),
      selection && !fillsWindow && action("Zoom in", rangeChanges("window_", selection)),
      window !== whole && action("Zoom out", rangeChanges("window_", null)),
      selection && chip(period(selection), rangeChanges("", null)),
      Boolean(filters.pid) && chip(`process ${filters.pid}`, { pid: null }),
      Boolean(filters.thread) && chip(`thread ${filters.thread}`, { thread: null }),
    );
  }
}
