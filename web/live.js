// Keeps up with a live recording. Updates load in the background, so zooming never waits.

import { DocumentCache } from "#web/context.js";
import { fetchDocument, unfollow } from "#web/server.js";
import { chosen } from "#web/state.js";

/** @import { Liveness } from "#web/header.js" */

/**
 * @typedef {object} Page
 * @property {(cache: DocumentCache) => Promise<unknown>} prepare fetches what the page shows
 * @property {(cache: DocumentCache) => Promise<void>} show
 * @property {(liveness: Liveness) => void} showStatus
 * @property {(error: unknown) => void} fail
 */

const POLL_MS = 1000;
const STALLED_MS = 6000;
// A live page waits this many times as long as its last update took, to spare the profiled host.
const PAUSE_FACTOR = 9;

const newPageId = () => Math.random().toString(36).slice(2);

export class LiveUpdater {
  /** When its run ends, the server waits until each page that has sent an id has left. */
  #pageId = newPageId();
  #page;
  #isDaemon;
  /** @type {Api.Extent} What the server has. */
  #progress;
  /** @type {Api.Extent} What has been fetched. */
  #fetched;
  /** @type {DocumentCache | null} Fetched, and not shown yet. */
  #pending = null;
  #updating = false;
  #connected = true;
  #pointerIsDown = false;
  #advancedAt = performance.now();
  #nextUpdateAt = 0;

  /**
   * @param {DocumentCache} first
   * @param {Page} page
   */
  constructor({ summary }, page) {
    this.#page = page;
    this.#isDaemon = summary.has_switches;
    this.#progress = this.#fetched = summary;
    addEventListener("hashchange", () => this.#showPending());
    addEventListener("pagehide", () => this.#fetched.finished || this.#leave());
    addEventListener("pointerdown", (event) => (this.#pointerIsDown = event.button === 0));
    addEventListener("pointermove", (event) => (this.#pointerIsDown = event.buttons === 1));
    addEventListener("pointerup", () => {
      this.#pointerIsDown = false;
      setTimeout(() => this.#showPending());
    });
    this.#showStatus();
  }

  /** Polls even while paused or hidden, because the server exits soon after the run ends. */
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
      const page = this.#fetched.finished ? null : this.#pageId;
      const progress = await fetchDocument("progress", { page, shown: this.#fetched.duration_s });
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
    const wanted = !chosen("paused") && !document.hidden && performance.now() >= this.#nextUpdateAt;
    return wanted && duration_s !== this.#fetched.duration_s;
  }

  async #update() {
    const start = performance.now();
    this.#updating = true;
    try {
      const next = new DocumentCache(fetchDocument, await fetchDocument("summary"));
      await this.#page.prepare(next);
      [this.#pending, this.#fetched] = [next, next.summary];
      await this.#showPending();
      if (next.summary.finished) this.#leave();
    } catch (error) {
      this.#page.fail(error);
    }
    this.#updating = false;
    this.#nextUpdateAt = performance.now() + (performance.now() - start) * PAUSE_FACTOR;
  }

  async #showPending() {
    const pending = this.#pending;
    // Replacing a link between press and release would swallow the click.
    if (pending && !this.#pointerIsDown && !chosen("paused")) {
      this.#pending = null;
      await this.#page.show(pending);
    }
    this.#showStatus();
  }

  /** Takes a new id, since the page may return from the history or see a daemon's next run. */
  #leave() {
    unfollow(this.#pageId);
    this.#pageId = newPageId();
  }

  #showStatus() {
    const stalled = performance.now() - this.#advancedAt > STALLED_MS;
    /** @type {Liveness} */
    let liveness = chosen("paused") ? "paused" : stalled ? "stalled" : "live";
    if (this.#fetched.finished) liveness = this.#pending && chosen("paused") ? "held" : "ended";
    else if (!this.#connected) liveness = "gone";
    this.#page.showStatus(liveness);
  }
}
