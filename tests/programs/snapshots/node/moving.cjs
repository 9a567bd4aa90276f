// Keeps fixed numbers of old objects, each kind only through young objects that it keeps replacing.
// It does so all the time if it is `busy`. Otherwise a line of input, `minor` or `major`, makes it
// do so around a collection of that type.
"use strict";
const { readSync, writeSync } = require("node:fs");

class Copied {}
class Wrapped {}
class Queued {}
class Rehashed {}
class Huge {}

const many = (Type, count) => Array.from({ length: count }, () => new Type());

let copied = many(Copied, 5000);
let huge = many(Huge, 40000);
let wrapped = { inner: { items: many(Wrapped, 5000) } };
const queue = many(Queued, 5000);
const table = new Map(many(Rehashed, 1000).entries());
let oldest = 0;

function replace() {
  copied = copied.slice();
  if (oldest % 1000 === 0) huge = huge.slice();
  wrapped = { inner: { items: wrapped.inner.items } };
  for (let i = 0; i < 100; i++, oldest++) {
    queue.push(queue[0]);
    queue.shift();
    table.set(oldest + 1000, table.get(oldest));
    table.delete(oldest);
  }
}

gc();
gc();
if (process.argv[2] === "busy") {
  setInterval(replace, 1);
  process.stdin.on("data", () => {}).on("end", () => process.exit());
  console.log("ready");
} else {
  const line = Buffer.alloc(16);
  for (writeSync(1, "ready\n"); readSync(0, line); writeSync(1, "done\n")) {
    replace();
    if (line.includes("minor")) gc({ type: "minor" });
    else gc();
    replace();
  }
}
