// A busy service with churn and a full cache. With the argument `leak` it keeps one order in 300.
// For each line of input it prints the time and how many orders it has kept.
"use strict";

class Order {
  constructor(id) {
    this.id = id;
    this.lines = new Array(100).fill(id);
  }
}

const CACHE_SIZE = 5000;
const ORDERS_PER_SECOND = 30000;
const leaks = process.argv[2] === "leak";
const cache = new Map();
const pending = [];
let served = 0;

function serve() {
  const order = new Order(served++);
  if (order.id % 8 === 0) cache.set(order.id, order);
  cache.delete(order.id - 8 * CACHE_SIZE);
  if (leaks && order.id % 300 === 0) pending.push(order);
}

while (cache.size < CACHE_SIZE) serve();
const [began, before] = [performance.now(), served];
setInterval(() => {
  const due = before + ((performance.now() - began) / 1000) * ORDERS_PER_SECOND;
  while (served < due) serve();
}, 5);

const report = () => console.log(JSON.stringify([performance.now() / 1000, pending.length]));
process.stdin.on("data", report).on("end", () => process.exit());
report();
