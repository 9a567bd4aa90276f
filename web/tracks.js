// The series that the timeline draws.

import { inGap, recordedIn } from "#web/gaps.js";
import { intensity, isRate, largest, quantity, roundStep } from "#web/units.js";

/**
 * @typedef {object} Track
 * @property {string} title
 * @property {string} colour a variable of theme.css
 * @property {number} start
 * @property {number} bucket
 * @property {Float64Array} values
 * @property {Api.Range[]} gaps
 * @property {number} peak
 * @property {(value: number) => string} format
 */

const BUCKETS = 300;
// Any finer, and a track shows the sampling interval rather than the program.
const FINEST_S = 0.1;
const FEWEST_SAMPLES = 9;
/** @type {Record<string, string>} Shown whenever they were collected. */
const PERMANENT_TRACKS = { cpu: "track-cpu", inuse_space: "track-heap", gc_pause: "track-gc" };

/**
 * A level is read at its bucket's end. If that falls in a gap, the previous level is kept.
 * @type {(levels: Float64Array, start: number, bucket: number, gaps: Api.Range[]) => Float64Array}
 */
function heldInGaps(levels, start, bucket, gaps) {
  return levels.map((level, at) => {
    return at && inGap(start + (at + 1) * bucket, gaps) ? Math.max(level, levels[at - 1]) : level;
  });
}

/** @type {(context: Context, profile: Api.ProfileInfo) => Promise<Track>} */
async function profileTrack(context, profile) {
  const { from, to } = context.window;
  const finest = Math.max(FINEST_S, FEWEST_SAMPLES / (Number(context.summary.settings.hz) || 99));
  const bucket = roundStep(Math.max((to - from) / BUCKETS, finest));
  const query = { ...context.filters, profile: profile.name, from, to, bucket };
  const { weights } = await context.get("timeline", query);
  // A sliver of a last bucket would turn one sample into a spike.
  const whole = weights.subarray(0, Math.max(Math.round((to - from) / bucket), 1));
  /** @type {(weight: number, at: number) => number} */
  const perSecond = (weight, at) => {
    const range = { from: from + at * bucket, to: Math.min(from + (at + 1) * bucket, to) };
    // So would a bucket that is mostly gap. Old data is summed by the minute, and timed at the
    // minute's start, which may be in a gap.
    const seconds = recordedIn(range, profile.gaps);
    return weight / (seconds >= finest / 2 ? seconds : range.to - range.from);
  };
  const amounts = profile.level ? heldInGaps(weights, from, bucket, profile.gaps) : weights;
  const values = isRate(profile) ? whole.map(perSecond) : amounts;
  return {
    title: profile.title,
    colour: PERMANENT_TRACKS[profile.name] ?? "accent",
    start: from,
    bucket,
    values,
    gaps: profile.gaps,
    peak: largest(values),
    format: (value) => intensity(value, 1, profile),
  };
}

/** @type {(context: Context) => Promise<Track | null>} */
async function memoryTrack(context) {
  const rss = await context.get("rss", { pid: context.filters.pid });
  if (!rss?.weights.length) return null;
  const { gaps } = context.summary.profiles[0]; // Those of the CPU, which every run samples.
  const [from, to] = [context.window.from / rss.bucket_s, context.window.to / rss.bucket_s];
  return {
    title: "Resident memory",
    colour: "track-rss",
    start: rss.start_s,
    bucket: rss.bucket_s,
    values: heldInGaps(rss.weights, rss.start_s, rss.bucket_s, gaps),
    gaps,
    peak: largest(rss.weights.subarray(Math.floor(from), Math.ceil(to))),
    format: (value) => quantity(value, "bytes"),
  };
}

/** @type {(context: Context) => Promise<Track[]>} */
export async function loadTracks(context) {
  const [first, ...others] = context.summary.profiles
    .filter((one) => one.collected && (one.name in PERMANENT_TRACKS || one === context.profile))
    .map((profile) => profileTrack(context, profile));
  const tracks = await Promise.all([first, memoryTrack(context), ...others]);
  // Most programs have no garbage collector, so an empty GC track is left out.
  const idle = (/** @type {Track} */ { colour, peak }) =>
    colour === PERMANENT_TRACKS.gc_pause && !peak && context.profile.name !== "gc_pause";
  return tracks.filter((track) => !!track).filter((track) => !idle(track));
}
