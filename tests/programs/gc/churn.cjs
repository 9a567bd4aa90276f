// Allocates in one function and computes in another. Needs --expose-gc.
// Arguments: rounds, megabytes to keep, and seconds of CPU time for which to go on allocating.
const fs = require("fs");
const v8 = require("v8");
let chain, survivors, result = 0;
const kept = [];

function allocate() {
  chain = null;
  for (let i = 0; i < 12000; i++) chain = { next: chain, a: i, b: i, c: i };
  for (let i = 0; i < 3000; i++) survivors = { next: survivors, a: i };
}

function compute() {
  for (let i = 0; i < 200000; i++) result = (result * 31 + i) & 0xffff;
}

function sizes() {
  const heap = v8.getHeapStatistics();
  return JSON.stringify({ heap: heap.total_heap_size, live: heap.used_heap_size }) + "\n";
}

for (let i = 0; i < Number(process.argv[3]); i += 100) kept.push(new Array(100 << 17));
for (let i = 0; i < Number(process.argv[2]); i++) {
  allocate();
  compute();
  if (i % 50 == 0) survivors = null;
}
for (const start = process.cpuUsage(); process.cpuUsage(start).user < process.argv[4] * 1e6; ) {
  allocate();
  survivors = null;
}
// A full collection may free the code of `allocate`. Code that was compiled after that could take its
// place, and leave it without a name. So all that runs afterwards has run before.
sizes();
fs.writeSync(1, "");
gc();
fs.writeSync(1, sizes());
process.reallyExit(0);
