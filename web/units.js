// Formats numbers, units and times.

/** @typedef {[size: number, name: string, from?: number]} Unit */

/**
 * Three significant digits, under the largest unit that fits.
 * @param {number} value
 * @param {Unit[]} units largest first
 */
function scaled(value, units) {
  const fits = units.find(([size, , from = size]) => Math.abs(value) >= from * 0.9995);
  const [size, name] = fits ?? units[units.length - 1];
  const number = Math.abs(value / size) < 1000 ? (value / size).toPrecision(3) : value / size;
  return value ? `${count(Number(number), 3)} ${name}` : "0";
}

/** @type {Intl.NumberFormat[]} Made when first used: the first takes tens of milliseconds. */
const formats = [];

/** @type {(value: number, decimals?: number) => string} */
export function count(value, decimals = 0) {
  formats[decimals] ??= new Intl.NumberFormat("en", { maximumFractionDigits: decimals });
  return formats[decimals].format(value);
}

/** @type {(value: number, noun: string, many?: string) => string} */
export const counted = (value, noun, many = `${noun}s`) =>
  `${count(value)} ${value === 1 ? noun : many}`;

/** @type {Record<string, Unit[]>} */
const UNITS = {
  nanoseconds: [
    [3600e9, "h"],
    [60e9, "min", 600e9], // as in the findings
    [1e9, "s"],
    [1e6, "ms"],
    [1e3, "µs"],
    [1, "ns"],
  ],
  bytes: [
    [1e12, "TB"],
    [1e9, "GB"],
    [1e6, "MB"],
    [1e3, "KB"],
    [1, "B"],
  ],
};

/** @type {(value: number, unit: string) => string} */
export const quantity = (value, unit) =>
  unit in UNITS ? scaled(value, UNITS[unit]) : count(value, Math.abs(value) < 10 ? 2 : 0);

/** @type {Record<string, string>} What one second per second means in each profile. */
const CONCURRENCY_UNITS = {
  cpu: "cores",
  offcpu: "threads",
  runqueue: "threads",
  lock_wait: "threads",
  lock_held: "locks",
};

/**
 * A profile's weight per second.
 * @param {number} value
 * @param {{name: string, unit: string}} profile
 */
export function rate(value, profile) {
  if (!Number.isFinite(value)) return "–"; // over a time that was not recorded
  const noun = CONCURRENCY_UNITS[profile.name];
  if (!noun) return `${quantity(value, profile.unit)}/s`;
  if (value > 0 && value < 5e5) return `<0.001 ${noun}`;
  return `${(value / 1e9).toFixed(value && Math.abs(value) < 1e7 ? 3 : 2)} ${noun}`;
}

/**
 * Formats the weight of a range. A GC pause counts whole at its start, so it has no rate.
 * @param {number} weight
 * @param {number} seconds
 * @param {{name: string, unit: string, level: boolean}} profile
 */
export const intensity = (weight, seconds, profile) =>
  isRate(profile) ? rate(weight / seconds, profile) : quantity(weight, profile.unit);

/** @type {(profile: {name: string, level: boolean}) => boolean} */
export const isRate = ({ name, level }) => !level && name !== "gc_pause";

/**
 * Never rounds a part up to the whole, or something down to nothing.
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  if (share > 0 && share < 0.05) return "<0.1%";
  if (share >= 99.95 && share < 100 - 1e-9) return ">99.9%";
  return `${share.toFixed(1)}%`;
}

/** @type {(part: number, whole: number, unit: string) => string} Such as `2 s (12.5%)`. */
export const portion = (part, whole, unit) => `${quantity(part, unit)} (${percent(part, whole)})`;

/** @param {number} seconds since the start of the recording */
export function clock(seconds) {
  const milliseconds = Math.round(seconds * 1000);
  const rest = (milliseconds % 60000) / 1000;
  const minutes = Math.floor(milliseconds / 60000);
  if (!minutes) return `${rest} s`;
  const pad = (/** @type {number} */ value) => (value < 10 ? `0${value}` : `${value}`);
  if (minutes < 60) return `${minutes}:${pad(rest)}`;
  return `${Math.floor(minutes / 60)}:${pad(minutes % 60)}:${pad(rest)}`;
}

/** @type {(range: {from: number, to: number}) => string} */
export const period = ({ from, to }) => `${clock(from)} – ${clock(to)}`;

/** @type {(extent: {duration_s: number, finished: boolean}) => string} */
export const covered = ({ duration_s, finished }) =>
  finished ? "whole recording" : `recording up to ${clock(Math.round(duration_s))}`;

/** @type {(source: Pick<Api.HeapSite, "function" | "file" | "line">) => string} */
export const place = ({ function: name, file, line }) =>
  file && line ? `${name} ${file.split("/").pop()}:${line}` : String(name);

/** @type {(text: string) => string} */
export const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

// From a minute on, whole minutes and hours, for which the recording stores sums.
const STEPS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];

/** @type {(seconds: number) => number} The first round length of time that is no shorter. */
export const roundStep = (seconds) =>
  STEPS.find((step) => step >= seconds) ?? 3600 * Math.ceil(seconds / 3600);

/** @type {(values: number[] | Float64Array) => number} */
export const sum = (values) => /** @type {number[]} */ (values).reduce((a, b) => a + b, 0);

/** @type {(values: Float64Array) => number} */
export const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
