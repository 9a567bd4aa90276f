// A daemon's collectors, switched on and off for each process.

import { h } from "#web/dom.js";
import { fetchDocument, request } from "#web/server.js";
import { clock } from "#web/units.js";

/** @type {Map<number, Api.ProcessSwitches>} The current states, even on a paused page. */
let running = new Map();
/** Whether the daemon answered last time. If not, the switches are disabled. */
let reachable = true;
/** @type {WeakMap<Element, () => void>} The function that repaints each switch. */
const painters = new WeakMap();

/** @type {(pid: number, collector: string) => Api.SwitchState | undefined} */
const stateOf = (pid, collector) => Object(running.get(pid))[collector];

async function refresh() {
  const answer = await fetchDocument("switches").catch(() => null);
  reachable = Boolean(answer);
  if (answer) running = new Map(answer.processes.map((process) => [process.pid, process]));
  for (const button of document.querySelectorAll("[role=switch]")) painters.get(button)?.();
}

addEventListener("polled", () => {
  if (!document.hidden && document.querySelector("[role=switch]")) refresh();
});

/** @type {(pid: number, collector: string) => HTMLElement} */
function toggle(pid, collector) {
  const button = h("button", {
    role: "switch",
    ariaLabel: `${collector} probes of process ${pid}`,
  });
  const paint = () => {
    const state = stateOf(pid, collector);
    const told = state?.changes.map(({ on, time_s }) => `${on ? "on" : "off"} at ${clock(time_s)}`);
    button.textContent = state ? (told?.at(-1) ?? (state.on ? "on" : "off")) : "ended";
    button.title = told?.join("\n") ?? "";
    button.ariaChecked = String(Boolean(state?.on));
    button.disabled = !state || !reachable;
  };
  button.onclick = async () => {
    button.disabled = true; // until it is painted again
    try {
      await request("api/switch", {}, { pid, collector, on: button.ariaChecked !== "true" });
    } catch (error) {
      button.textContent = "failed";
      button.title = String(error);
    }
  };
  painters.set(button, paint);
  paint();
  return button;
}

/** @type {(context: Context) => Promise<Column<{pid: number, process: string}>[]>} */
export async function switchColumns({ summary, cache }) {
  if (!summary.has_switches || summary.finished) return [];
  await cache.memoize("switches", refresh);
  return Object.entries(summary.switches).map(([collector, title]) => ({
    title,
    style: "text",
    value: (row) => Number(stateOf(row.pid, collector)?.on ?? -1),
    cell: (row) => running.get(row.pid)?.name === row.process && toggle(row.pid, collector),
  }));
}
