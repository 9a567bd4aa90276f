// What to say when there is nothing to draw.

import { button, emptyState, h } from "#web/dom.js";
import { choose } from "#web/state.js";

/** @import { Context, Profile } from "#web/context.js" */

/** @type {[prefix: string, tells: string, flags: string][]} */
const COLLECTORS = [
  ["offcpu", "where threads sleep and block", "--off-cpu"],
  ["runqueue", "where threads wait for a free CPU", "--off-cpu"],
  ["lock_", "which locks are fought over, and who holds them", "--locks"],
  ["alloc_", "who calls malloc and new", "--heap sampled"],
  ["inuse_", "who allocated the memory that is still in use", "--heap sampled"],
  ["page_faults", "who makes resident memory grow", "--heap sampled"],
  ["gc_pause", "which code sets off the garbage collector", ""],
  ["managed_", "who allocates in a garbage-collected heap", ""],
];

/** @param {Profile} profile */
export function collectorOff(profile) {
  const [, tells, flags] = COLLECTORS.find(([prefix]) => profile.name.startsWith(prefix)) ?? [];
  const remedy = flags
    ? "Record it with:"
    : "It needs a runtime that ebpfprof can observe, and a recording without --no-gc.";
  return emptyState(
    `${profile.title}: not recorded`,
    tells && h("p", {}, `This profile shows ${tells}. ${remedy}`),
    flags && h("code", {}, `sudo ebpfprof attach ${flags} PID`),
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
      h("p", {}, `The profile “${profile.title}” has no data for this time, process and thread.`),
      button("Clear the filters", () => choose({ from: null, to: null, pid: null, thread: null })),
    );
  }
  const idle = profile.name === "cpu" ? " A program that only waits uses no CPU." : "";
  return summary.finished || summary.extract
    ? emptyState(`${profile.title}: nothing happened`, h("p", {}, `The collector was on.${idle}`))
    : emptyState("Waiting for data", h("p", {}, `It shows up here within a second or two.${idle}`));
}
