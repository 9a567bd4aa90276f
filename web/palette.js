// Frames are coloured by the kind of their code, in a shade that a hash of the name picks.

import { span, themed } from "#web/dom.js";

/** @import { Func } from "#web/tree.js" */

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

/** @type {(kind: string) => HTMLElement} */
export const swatch = (kind) => span(`swatch ${kind}`);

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
