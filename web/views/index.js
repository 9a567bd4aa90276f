// The tabs, in order. The first is the one that the page opens on.

import { compare } from "./compare.js";
import { flame } from "./flame.js";
import { functions } from "./functions.js";
import { gc } from "./gc.js";
import { heatmap } from "./heatmap.js";
import { memory } from "./memory.js";
import { overview } from "./overview.js";
import { processes, threads } from "./threads.js";

export const VIEWS = [overview, flame, functions, heatmap, gc, memory, threads, processes, compare];
