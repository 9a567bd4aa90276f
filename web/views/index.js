// The tabs, in order. The first is the one that the page opens on.

import { comparePanel } from "#web/views/compare.js";
import { flamePanel } from "#web/views/flame.js";
import { functionsPanel } from "#web/views/functions.js";
import { gcPanel } from "#web/views/gc.js";
import { heatmapPanel } from "#web/views/heatmap.js";
import { memoryPanel } from "#web/views/memory.js";
import { overviewPanel } from "#web/views/overview.js";
import { processesPanel, threadsPanel } from "#web/views/threads.js";

/** @type {View[]} */
export const VIEWS = [
  { id: "overview", title: "Overview", ...overviewPanel() },
  { id: "flame", title: "Flame graph", ...flamePanel() },
  { id: "functions", title: "Functions", ...functionsPanel() },
  { id: "heatmap", title: "Heat map", ...heatmapPanel() },
  { id: "gc", title: "GC", ...gcPanel() },
  { id: "memory", title: "Memory", ...memoryPanel() },
  { id: "threads", title: "Threads", ...threadsPanel() },
  { id: "processes", title: "Processes", ...processesPanel() },
  { id: "compare", title: "Compare", ...comparePanel() },
];
