// Colours and canvases. A frame's colour is its kind of code, in a shade that its name picks.

import { span } from "#web/dom.js";

/** @type {Record<string, string>} */
export const KINDS = {
  native: "Native",
  kernel: "Kernel",
  managed: "Managed",
  interpreter: "Interpreter",
  unmeasured: "Not measured",
};

const SHADES = 8;
const STRIPE = 7;

/** @type {Record<string, string>} Cached, since getComputedStyle forces a style recalculation. */
const variables = {};

/** @param {string} name of a variable in theme.css */
export function themed(name) {
  const root = document.documentElement;
  const read = () => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
  return (variables[`${root.dataset.theme} ${name}`] ??= read());
}

/**
 * Size a canvas for the screen's pixel ratio, clear it, and return its context.
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 */
export function prepareCanvas(canvas, width, height) {
  const [across, down] = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
  }
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const ctx = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  ctx.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  ctx.clearRect(0, 0, width, height);
  ctx.textBaseline = "middle";
  ctx.textAlign = "left";
  ctx.lineWidth = 1;
  return ctx;
}

/** @type {(name: string) => number} */
function shadeOf(name) {
  let hash = name.length;
  for (let at = Math.max(name.length - 12, 0); at < name.length; at++) {
    hash = (hash * 31 + name.charCodeAt(at)) % 65521;
  }
  return hash % SHADES;
}

/** @returns {(func: Func) => string} for the theme of the moment */
export function kindColours() {
  const shades = Object.fromEntries(
    Object.keys(KINDS).map((kind) => {
      const [hue, saturation, lightness] = themed(kind).split(" ").map(parseFloat);
      const shade = (/** @type {number} */ n) =>
        `hsl(${hue + 2.5 * n - 9} ${saturation}% ${lightness + ((n * 3) % SHADES) - 4}%)`;
      return [kind, Array.from({ length: SHADES }, (_, n) => shade(n))];
    }),
  );
  const neutral = themed("frame-neutral");
  return (func) => shades[func.kind]?.[shadeOf(func.name)] ?? neutral;
}

/** @param {string} kind a variable of theme.css. Any other name gives grey. */
export function swatch(kind) {
  const element = span("swatch");
  if (kind in KINDS || kind.startsWith("frame-")) element.style.background = `hsl(var(--${kind}))`;
  return element;
}

/** @param {Func[]} functions */
export function legend(functions) {
  const kinds = Object.keys(KINDS).filter((kind) =>
    functions.some((f) => f.kind === kind && f.total),
  );
  return kinds.map((kind) => span("key", swatch(kind), KINDS[kind]));
}

/** @type {(ctx: CanvasRenderingContext2D) => CanvasPattern | string} A fill for gaps. */
export function hatching(ctx) {
  const tile = Object.assign(document.createElement("canvas"), { width: STRIPE, height: STRIPE });
  const brush = /** @type {CanvasRenderingContext2D} */ (tile.getContext("2d"));
  Object.assign(brush, { fillStyle: themed("muted"), globalAlpha: 0.45 });
  for (let at = 0; at < STRIPE; at++) brush.fillRect(at, STRIPE - 1 - at, 1, 1);
  return ctx.createPattern(tile, "repeat") ?? themed("line");
}
