// Keeps up with a live recording. New data is fetched aside, so zooming never waits for it.

import { Answers } from "#web/context.js";
import { askServer, unfollow } from "#web/server.js";
import { chosen } from "#web/state.js";

/** @import { Extent } from "#web/context.js" */
/** @import { Liveness } from "#web/header.js" */

/**
 * @typedef {object} Page
 * @property {(answers: Answers) => Promise<unknown>} prepare fetches what the page shows
 * @property {(answers: Answers) => Promise<void>} show
 * @property {(liveness: Liveness) => void} showStatus
 * @property {(error: unknown) => void} fail
 */

const POLL_MS = 1000;
const STALLED_MS = 6000;
// A live page waits this many times as long as its last update took, to spare the profiled host.
const REST = 9;

const newName = () => Math.random().toString(36).slice(2);

export class Follower {
  /** The server outlasts its run until each page that has given a name has left. */
  #name = newName();
  #page;
  #isDaemon;
  /** @type {Extent} What the server has. */
  #progress;
  /** @type {Extent} What has been fetched. */
  #fetched;
  /** @type {Answers | null} Fetched, and not shown yet. */
  #held = null;
  #updating = false;
  #connected = true;
  #pointerIsDown = false;
  #advancedAt = performance.now();
  #restedAt = 0;

  /**
   * @param {Answers} first
   * @param {Page} page
   */
  constructor({ summary }, page) {
    this.#page = page;
    this.#isDaemon = summary.has_switches;
    this.#progress = this.#fetched = summary;
    addEventListener("hashchange", () => this.#release());
    addEventListener("pagehide", () => this.#fetched.finished || this.#leave());
    addEventListener("pointerdown", (event) => (this.#pointerIsDown = event.button === 0));
    addEventListener("pointermove", (event) => (this.#pointerIsDown = event.buttons === 1));
    addEventListener("pointerup", () => {
      this.#pointerIsDown = false;
      setTimeout(() => this.#release());
    });
    this.#showStatus();
  }

  /** Asks even while paused or hidden: there is no second chance to hear of the run's end. */
  async follow() {
    // A daemon may be started again.
    while (!this.#fetched.finished || this.#isDaemon) {
      await this.#poll();
      if (this.#isDue()) this.#update();
      this.#showStatus();
      dispatchEvent(new Event("polled"));
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #poll() {
    try {
      const page = this.#fetched.finished ? null : this.#name;
      const progress = await askServer("progress", { page });
      if (progress.duration_s !== this.#progress.duration_s) this.#advancedAt = performance.now();
      [this.#progress, this.#connected] = [progress, true];
    } catch (error) {
      this.#connected = false;
      if (!this.#fetched.finished) this.#page.fail(error);
    }
  }

  #isDue() {
    const { duration_s, finished } = this.#progress;
    if (this.#updating || !this.#connected) return false;
    if (finished) return !this.#fetched.finished;
    const wanted = !chosen("paused") && !document.hidden && performance.now() >= this.#restedAt;
    return wanted && duration_s !== this.#fetched.duration_s;
  }

  async #update() {
    const start = performance.now();
    this.#updating = true;
    try {
      const next = new Answers(askServer, await askServer("summary", {}));
      await this.#page.prepare(next);
      [this.#held, this.#fetched] = [next, next.summary];
      await this.#release();
      if (next.summary.finished) this.#leave();
    } catch (error) {
      this.#page.fail(error);
    }
    this.#updating = false;
    this.#restedAt = performance.now() + (performance.now() - start) * REST;
  }

  async #release() {
    const held = this.#held;
    // Replacing a link between press and release would swallow the click.
    if (held && !this.#pointerIsDown && !chosen("paused")) {
      this.#held = null;
      await this.#page.show(held);
    }
    this.#showStatus();
  }

  /** It may come back: from the browser's history, or to a daemon's next run. */
  #leave() {
    unfollow(this.#name);
    this.#name = newName();
  }

  #showStatus() {
    const stalled = performance.now() - this.#advancedAt > STALLED_MS;
    /** @type {Liveness} */
    let liveness = chosen("paused") ? "paused" : stalled ? "stalled" : "live";
    if (this.#fetched.finished) liveness = this.#held && chosen("paused") ? "held" : "ended";
    else if (!this.#connected) liveness = "gone";
    this.#page.showStatus(liveness);
  }
}
