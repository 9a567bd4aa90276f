// Draws the page whenever the URL changes, and whenever a live recording has grown.

import { DocumentCache, Context } from "#web/context.js";
import { emptyState, fill, h, hideTooltip, showIn } from "#web/dom.js";
import { collectorOff } from "#web/empty.js";
import { Header } from "#web/header.js";
import { listenForKeys, showKeys, switchTheme } from "#web/keys.js";
import { LiveUpdater } from "#web/live.js";
import { openSnapshot } from "#web/offline/index.js";
import { fetchDocument } from "#web/server.js";
import { chosen } from "#web/state.js";
import { Timeline } from "#web/timeline.js";
import { count } from "#web/units.js";
import { VIEWS } from "#web/views/index.js";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const header = new Header({ theme: switchTheme, help: showKeys, fail });
const timeline = new Timeline();
const stage = h("main");
const alert = h("div", { className: "alert", role: "alert", hidden: true });

/** @type {DocumentCache} */
let cache;
let newest = 0;

function current() {
  const wanted = chosen("view") || (cache.summary.has_baseline && "compare");
  return VIEWS.find(({ id }) => id === wanted) ?? VIEWS[0];
}

/** @param {unknown} error whose message is a cause and a remedy, a line each */
function fail(error) {
  const lines = (error instanceof Error ? error.message : String(error)).trim().split("\n");
  fill(alert, ...lines.map((line) => h("span", {}, line))).hidden = false;
}

/**
 * Fetch all that the URL asks for.
 * @param {DocumentCache} source
 * @returns {Promise<() => void>} what draws it
 */
async function load(source) {
  const view = current();
  const context = await Context.load(source);
  const [drawView, drawTimeline] = await Promise.all([
    context.profile.collected ? view.load(context) : () => collectorOff(context.profile),
    timeline.load(context),
  ]);
  return () => {
    drawTimeline();
    showIn(stage, view.element, drawView);
  };
}

async function render() {
  const turn = ++newest;
  const dark = chosen("theme") ? chosen("theme") === "dark" : prefersDark.matches;
  const { dataset } = document.documentElement;
  if (dataset.theme !== (dark ? "dark" : "light")) dataset.theme = dark ? "dark" : "light";
  stage.ariaBusy = "true";
  const loading = load(cache);
  header.show(new Context(cache), VIEWS, current());
  try {
    const draw = await loading;
    if (turn !== newest) return;
    stage.ariaBusy = "false";
    alert.hidden = true;
    draw();
  } catch (error) {
    if (turn !== newest) return;
    stage.ariaBusy = "false";
    fail(error);
    // The old drawing belongs to other filters, and must not be taken for this view.
    stage.replaceChildren(emptyState("This view could not be loaded"));
  }
  dispatchEvent(new Event("drawn"));
}

async function start() {
  document.body.append(header.element, alert, timeline.element, header.tabs, stage, header.footer);
  const snapshot = document.getElementById("snapshot")?.textContent;
  const ask = snapshot ? await openSnapshot(snapshot) : fetchDocument;
  const summary = ask("summary");
  count(0); // The first number is slow to format: get that done while the server works.
  cache = new DocumentCache(ask, await summary);
  const updater =
    !snapshot &&
    !cache.summary.finished &&
    new LiveUpdater(cache, {
      prepare: load,
      show(next) {
        cache = next;
        return render();
      },
      showStatus: (liveness) => header.showStatus(liveness),
      fail,
    });

  addEventListener("hashchange", () => {
    hideTooltip();
    render();
  });
  prefersDark.onchange = render;
  listenForKeys(VIEWS);
  await Promise.all([render(), updater && updater.follow()]);
}

header.showStatus("saved");
start().catch(fail);
