// The tabs, in order. The first is the one that the page opens on.

import { compare } from "#web/views/compare.js";
import { flame } from "#web/views/flame.js";
import { functions } from "#web/views/functions.js";
import { gc } from "#web/views/gc.js";
import { heatmap } from "#web/views/heatmap.js";
import { memory } from "#web/views/memory.js";
import { overview } from "#web/views/overview.js";
import { processes, threads } from "#web/views/threads.js";

export const VIEWS = [overview, flame, functions, heatmap, gc, memory, threads, processes, compare];
