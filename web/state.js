// Everything that the user has chosen. It lives in the URL's fragment and nowhere else.

const current = () => new URLSearchParams(location.hash.slice(1));

/** @type {(name: string) => string} */
export const chosen = (name) => current().get(name) ?? "";

/** @type {(name: string) => string[]} */
export const chosenList = (name) => current().getAll(name);

/**
 * The range in PREFIXfrom and PREFIXto, cut to fit its limits.
 * @param {string} prefix
 * @param {Api.Range} limits
 * @returns {Api.Range | null}
 */
export function chosenRange(prefix, limits) {
  const [start, end] = [chosen(`${prefix}from`), chosen(`${prefix}to`)];
  const from = Math.max(Number(start || 0), limits.from);
  const to = Math.min(Number(end || Infinity), limits.to);
  return (start || end) && from < to ? { from, to } : null;
}

/**
 * Sorted and without empty values, so that equal queries give equal cache keys.
 * @param {Query} query
 */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value || value === 0);
  const parameters = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  parameters.sort();
  return parameters.toString();
}

/** @type {(filters: Changes, thread: {pid: number, tid: number, name: string}) => boolean} */
export const admits = (filters, { pid, tid, name }) =>
  (!filters.pid || Number(filters.pid) === pid) &&
  (!filters.thread || filters.thread === name || filters.thread === String(tid));

/** @type {(prefix: string, range: Api.Range | null) => Changes} */
export const rangeChanges = (prefix, range) => ({
  [`${prefix}from`]: range && Number(range.from.toFixed(3)),
  [`${prefix}to`]: range && Number(range.to.toFixed(3)),
});

/**
 * @param {Changes} changes an empty value removes the name
 * @param {URLSearchParams} next the state to start from
 */
export function linkTo(changes, next = current()) {
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    if (Array.isArray(value)) value.forEach((item) => next.append(name, item));
    else if (value || value === 0) next.set(name, String(value));
  }
  return `#${next}`;
}

/**
 * @param {Changes} changes
 * @param {{replace?: boolean}} options `replace` keeps a keystroke out of the browser's history
 */
export function choose(changes, { replace = false } = {}) {
  const link = linkTo(changes);
  if (link === (location.hash || "#")) return;
  history[replace ? "replaceState" : "pushState"](null, "", link);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

/** @type {(name: string, changes?: Changes) => void} */
export const toggle = (name, changes) => choose({ ...changes, [name]: chosen(name) ? null : 1 });
