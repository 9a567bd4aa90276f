// The messages that replace a view when it has nothing to draw.

import { button, emptyState, h } from "#web/dom.js";
import { choose } from "#web/state.js";

/** @param {Api.ProfileInfo} profile */
export function collectorOff({ title, shows, option }) {
  const remedy = option
    ? "Record it with:"
    : "It needs a runtime that ebpfprof can observe, and a recording without --no-gc.";
  return emptyState(
    `${title}: not recorded`,
    shows && `This profile shows ${shows}. ${remedy}`,
    option && h("code", {}, `sudo ebpfprof attach ${option} PID`),
    button("Back to CPU", () => choose({ profile: "cpu" })),
  );
}

/** @param {Context} context */
export function nothingSelected({ selection, seconds, filters, summary, profile }) {
  if (selection && !seconds) {
    const all = button("Show all the time", () => choose({ from: null, to: null }));
    return emptyState(`${profile.title}: not recorded at this time`, all);
  }
  if (selection || filters.pid || filters.thread) {
    return emptyState(
      "Nothing matches these filters",
      `The profile “${profile.title}” has no data for this time, process and thread.`,
      button("Clear the filters", () => choose({ from: null, to: null, pid: null, thread: null })),
    );
  }
  const idle = profile.name === "cpu" ? " A program that only waits uses no CPU." : "";
  return summary.finished || summary.extract
    ? emptyState(`${profile.title}: nothing happened`, `The collector was on.${idle}`)
    : emptyState("Waiting for data", `It shows up here within a second or two.${idle}`);
}
