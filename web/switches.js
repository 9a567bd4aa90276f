// A daemon's collectors, switched on and off for each process.

import { h } from "./dom.js";
import { request } from "./server.js";
import { clock } from "./units.js";

/** @import { Context } from "./context.js" */
/** @import { Column } from "./table.js" */

/** @typedef {{on: boolean, changes: {time_s: number, on: boolean}[]}} State */
/** @typedef {{pid: number, name: string, heap: State, gc: State, off_cpu: State, locks: State}} Switches */

const TITLES = { heap: "Heap probes", gc: "GC probes", off_cpu: "Off CPU", locks: "Locks" };

/** @type {(pid: number, collector: string, state: State) => HTMLElement} */
function toggle(pid, collector, { on, changes }) {
  const told = changes.map((change) => `${change.on ? "on" : "off"} at ${clock(change.time_s)}`);
  const button = h(
    "button",
    { title: told.join("\n"), role: "switch" },
    told.at(-1) ?? (on ? "on" : "off"),
  );
  button.ariaChecked = String(on);
  button.ariaLabel = `${collector} probes of process ${pid}`;
  button.onclick = async () => {
    button.disabled = true; // until the recording shows the change
    try {
      await request("api/switch", {}, { pid, collector, on: !on });
    } catch (error) {
      button.textContent = "failed";
      button.title = String(error);
    }
  };
  return button;
}

/** @type {(context: Context) => Promise<Column<{pid: number, process: string}>[]>} */
export async function switchColumns(context) {
  const { command, finished } = context.summary;
  /** @type {{processes: Switches[]} | null} */
  const answer = command === "system" && !finished ? await context.get("switches", {}) : null;
  if (!answer) return [];
  const running = new Map(answer.processes.map((process) => [process.pid, process]));
  return /** @type {const} */ (["heap", "gc", "off_cpu", "locks"]).map((collector) => ({
    title: TITLES[collector],
    style: "text",
    value: (row) => Number(running.get(row.pid)?.[collector].on ?? -1),
    cell(row) {
      const process = running.get(row.pid);
      return process?.name === row.process ? toggle(row.pid, collector, process[collector]) : "";
    },
  }));
}
