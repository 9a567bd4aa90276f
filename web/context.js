// The context that a view is given: the user's filters, and access to the API's documents.

import { recordedIn } from "#web/gaps.js";
import { chosen, chosenRange, queryString } from "#web/state.js";
import { Tree } from "#web/tree.js";

const CACHE_SIZE = 12;

/** Caches the documents that describe one moment of a recording. */
export class DocumentCache {
  /** @type {Map<string, Promise<any>>} Least recently used first. */
  #entries = new Map();

  /**
   * @param {Ask} ask
   * @param {Api.RunSummary} summary
   */
  constructor(ask, summary) {
    // Later queries must stop at this summary's duration. A daemon's store may grow at any time.
    const grows = !summary.extract && (!summary.finished || summary.command === "system");
    this.until = grows ? summary.duration_s : null;
    /** @type {Ask} */
    this.ask = (name, query) => ask(name, { ...query, until: this.until });
    this.summary = summary;
  }

  /**
   * @template T
   * @param {string} key
   * @param {() => Promise<T>} make
   * @returns {Promise<T>}
   */
  memoize(key, make) {
    const answer = this.#entries.get(key) ?? make();
    this.#entries.delete(key);
    this.#entries.set(key, answer);
    answer.catch(() => this.#entries.delete(key));
    if (this.#entries.size > CACHE_SIZE) this.#entries.delete([...this.#entries.keys()][0]);
    return answer;
  }
}

export class Context {
  /**
   * Fetches the gaps of the filtered processes, since a daemon switches collectors per process.
   * @param {DocumentCache} cache
   */
  static async load(cache) {
    const context = new Context(cache);
    const { pid, thread } = context.filters;
    if (cache.summary.command !== "system" || !(pid || thread)) return context;
    return new Context(cache, await context.get("gaps", { pid, thread }));
  }

  /**
   * @param {DocumentCache} cache
   * @param {Record<string, Api.Range[]>} gaps by profile, in place of the summary's
   */
  constructor(cache, gaps = {}) {
    const profiles = cache.summary.profiles.map((p) => ({ ...p, gaps: gaps[p.name] ?? p.gaps }));
    const summary = { ...cache.summary, profiles };
    this.cache = cache;
    this.summary = summary;
    const { extract } = summary;
    const name = chosen("profile") || extract?.profile;
    this.profile = summary.profiles.find((p) => p.name === name) ?? summary.profiles[0];
    /** The whole recording, or the part that was exported. */
    this.whole = { from: extract?.from ?? 0, to: extract?.to ?? summary.duration_s };
    /** The time that the timeline shows. */
    this.window = chosenRange("window_", this.whole) ?? this.whole;
    /** The time that was dragged over, if any. */
    this.selection = chosenRange("", this.whole);
    /** The time that the views cover. */
    this.range = this.selection ?? this.whole;
    /** The seconds of `range` in which the profile was recorded. Divide by this to get a rate. */
    this.seconds = recordedIn(this.range, this.profile.gaps);
    /** @type {Query} The filters of a document that is not about one profile. */
    this.scope = { pid: chosen("pid"), thread: chosen("thread"), ...this.selection };
    /** @type {Query} */
    this.filters = { profile: this.profile.name, ...this.scope };
  }

  /** @type {Ask} */
  get(name, query = {}) {
    const { cache } = this;
    return cache.memoize(`${name}?${queryString(query)}`, () => cache.ask(name, query));
  }

  tree() {
    const query = { ...this.filters, lines: 1, interpreter: chosen("interpreter") };
    const build = async () => new Tree(await this.cache.ask("stacks", query));
    return this.cache.memoize(`tree?${queryString(query)}`, build);
  }
}
