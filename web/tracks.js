// The series that the timeline draws.

import { intensity, isRate, largest, quantity, roundStep } from "./units.js";

/** @import { Context, Profile } from "./context.js" */

/**
 * @typedef {object} Track
 * @property {string} title
 * @property {string} colour a variable of theme.css
 * @property {number} start
 * @property {number} bucket
 * @property {Float64Array} values
 * @property {number} peak
 * @property {(value: number) => string} format
 */

const BUCKETS = 300;
// Any finer, and a track at 99 Hz shows the beat of the sampling rather than the program.
const FINEST_S = 0.1;
/** @type {Record<string, string>} Shown whenever they were collected. */
const STANDING = { cpu: "track-cpu", inuse_space: "track-heap", gc_pause: "track-gc" };

/** @type {(context: Context, profile: Profile) => Promise<Track>} */
async function profileTrack(context, profile) {
  const { from, to } = context.window;
  const bucket = roundStep(Math.max((to - from) / BUCKETS, FINEST_S));
  const query = { ...context.filters, profile: profile.name, from, to, bucket };
  /** @type {Float64Array} */
  const weights = (await context.get("timeline", query)).weights;
  // A sliver of a last bucket would turn one sample into a spike.
  const whole = weights.subarray(0, Math.max(Math.round((to - from) / bucket), 1));
  const values = isRate(profile)
    ? whole.map((weight, at) => weight / Math.min(bucket, to - from - at * bucket))
    : weights;
  return {
    title: profile.title,
    colour: STANDING[profile.name] ?? "accent",
    start: from,
    bucket,
    values,
    peak: largest(values),
    format: (value) => intensity(value, 1, profile),
  };
}

/** @type {(context: Context) => Promise<Track | null>} */
async function memoryTrack(context) {
  const rss = await context.get("rss", { pid: context.filters.pid });
  if (!rss?.weights.length) return null;
  return {
    title: "Resident memory",
    colour: "track-rss",
    start: rss.start_s,
    bucket: rss.bucket_s,
    values: rss.weights,
    peak: largest(rss.weights),
    format: (value) => quantity(value, "bytes"),
  };
}

/** @type {(context: Context) => Promise<Track[]>} */
export async function loadTracks(context) {
  const [first, ...others] = context.summary.profiles
    .filter((one) => one.collected && (one.name in STANDING || one === context.profile))
    .map((profile) => profileTrack(context, profile));
  const tracks = await Promise.all([first, memoryTrack(context), ...others]);
  // Most programs have no collector.
  const idle = (/** @type {Track} */ { colour, peak }) =>
    colour === STANDING.gc_pause && !peak && context.profile.name !== "gc_pause";
  return tracks.filter((track) => !!track).filter((track) => !idle(track));
}
