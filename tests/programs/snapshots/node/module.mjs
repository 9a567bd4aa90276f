// An ES module with more variables than a ScopeInfo lists by name. It waits for its input.
import { readSync, writeSync } from "node:fs";

class Order {}
const many = (count) => Array.from({ length: count }, () => new Order());

export const exported = many(3000);
const inner = many(2000);

const names = Array.from({ length: 100 }, (_, n) => `v${n}`);
const body = `let ${names}; v42 = value; return () => [${names}];`;
export const wide = [0, 1].map((n) => new Function("value", body)(many(1000 * n)))[1];
export const size = () => inner.length;

setImmediate(() => {
  gc();
  writeSync(1, "ready\n");
  readSync(0, Buffer.alloc(1));
});
