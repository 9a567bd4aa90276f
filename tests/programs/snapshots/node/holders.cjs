// Holds objects in every way that has a name, prints V8's own figures and waits for its input.
// For each line that it is then given, it writes a heap snapshot to that path.
"use strict";
const { EventEmitter } = require("node:events");
const fs = require("node:fs");
const v8 = require("node:v8");
const { Worker, isMainThread, parentPort } = require("node:worker_threads");

class Entity {
  constructor(id) {
    this.id = id;
    this.note = `note of ${id}`;
  }
}
class Order extends Entity {}
class Session extends Entity {}
class Forgotten extends Entity {}
class Detail extends Entity {}
class Job extends Entity {}

const many = (Type, count) => Array.from({ length: count }, (_, id) => new Type(id));

class Shop {
  #receipts = many(Order, 3000);
  constructor() {
    this.state = { sessions: new Map(many(Session, 20000).map((each) => [`key${each.id}`, each])) };
  }
}

function counter(size) {
  const seen = many(Order, size);
  return () => seen.length;
}

function start() {
  const backlog = many(Order, 4000);
  setInterval(() => backlog.length, 1e9);
}

function finished() {
  const temporary = many(Forgotten, 5000);
  return () => temporary;
}

const pending = [];
const held = {};
const buffers = [];
const details = new WeakMap();
const watched = [];
const byToken = {};
const bus = new EventEmitter();
const scratch = { buffers: null };
let shop, first, second, lastCall;

function fill() {
  pending.push(...many(Order, 50000));
  shop = new Shop();
  [first, second] = [counter(2000), counter(1000)];
  globalThis.registry = many(Order, 6000);
  exports.catalog = many(Order, 7000);
  held.keys = many(Session, 1500);
  held.keys.forEach((key) => details.set(key, new Detail(key.id)));
  byToken[["secret", "Token"].join("")] = many(Order, 2500);
  for (let i = 0; i < 40; i++) buffers.push(Buffer.alloc(100000, 1));
  scratch.buffers = Array.from({ length: 40 }, () => Buffer.alloc(100000, 1));
  bus.setMaxListeners(0);
  many(Session, 3500).forEach((session) => bus.on("tick", () => session));
  start();
  many(Job, 1200).forEach((job) => setInterval(() => job, 1e8));
  lastCall = finished();
  watched.push(...lastCall().map((each) => new WeakRef(each)));
  lastCall().forEach((key) => details.set(key, new Forgotten(key.id)));
}

function report() {
  gc();
  gc();
  const used = v8.getHeapStatistics().used_heap_size;
  lastCall = scratch.buffers = null;
  fs.writeSync(1, `${JSON.stringify({ used })}\n`);
  const line = Buffer.alloc(4096);
  for (let size; (size = fs.readSync(0, line)); ) {
    v8.writeHeapSnapshot(line.toString("utf8", 0, size).trim());
    fs.writeSync(1, "written\n");
  }
  process.exit();
}

if (!isMainThread) {
  const jobs = many(Job, 8000);
  parentPort.on("message", () => jobs.length);
  gc();
  parentPort.postMessage("ready");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
} else if (process.argv[2] === "worker") {
  new Worker(__filename).on("message", report);
} else {
  setImmediate(fill);
  setImmediate(() => setImmediate(report));
}
