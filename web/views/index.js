// The tabs, in order. The first is the one that the page opens on.

import * as compare from "#web/views/compare.js";
import { flamePanel } from "#web/views/flame.js";
import * as functions from "#web/views/functions.js";
import * as gc from "#web/views/gc.js";
import * as heatmap from "#web/views/heatmap.js";
import * as memory from "#web/views/memory.js";
import * as overview from "#web/views/overview.js";
import { processesPanel, threadsPanel } from "#web/views/threads.js";

/** @type {View[]} */
export const VIEWS = [
  { id: "overview", title: "Overview", ...overview },
  { id: "flame", title: "Flame graph", ...flamePanel() },
  { id: "functions", title: "Functions", ...functions },
  { id: "heatmap", title: "Heat map", ...heatmap },
  { id: "gc", title: "GC", ...gc },
  { id: "memory", title: "Memory", ...memory },
  { id: "threads", title: "Threads", ...threadsPanel },
  { id: "processes", title: "Processes", ...processesPanel },
  { id: "compare", title: "Compare", ...compare },
];
