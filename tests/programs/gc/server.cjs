// An HTTP server in which `orders` allocates three times as much as `stock`, and `checksum` nothing.
// The argument says what they allocate. It prints its port, and exits when /quit is requested.
// Needs --expose-gc and --allow-natives-syntax.
const fs = require("fs");
const http = require("http");

const kept = new Array(400);
let turn = 0, latest, sum = 0;

const makers = {
  young() {
    latest = null;
    for (let i = 0; i < 700; i++) latest = { next: latest, a: i, b: i, c: i };
  },
  // These survive, so V8 learns to allocate them in the old space at once.
  old() {
    let chain = null;
    for (let i = 0; i < 700; i++) chain = { next: chain, a: i, b: i, c: i };
    kept[turn++ % kept.length] = chain;
  },
  large() {
    latest = new Array(20000);
  },
  // These lie outside the heap.
  buffers() {
    kept[turn++ % kept.length] = Buffer.allocUnsafeSlow(200000);
  },
};
const make = makers[process.argv[2]];

function orders(count) {
  for (let i = 0; i < 3 * count; i++) make();
}

function stock(count) {
  for (let i = 0; i < count; i++) make();
}

function checksum() {
  for (let i = 0; i < 50000; i++) sum = (sum * 31 + i) & 0xffff;
}

// Optimized, they could be inlined, or be compiled again where other code has been.
%NeverOptimizeFunction(orders);
%NeverOptimizeFunction(stock);

const server = http.createServer((request, response) => {
  if (request.url == "/quit") {
    gc(); // The log then accounts for everything.
    process.reallyExit(0);
  }
  const count = 1 + Math.floor(Math.random() * 6);
  orders(count);
  stock(count);
  if (make == makers.buffers) for (let i = 0; i < 4; i++) makers.young();
  checksum();
  response.end("ok");
});
server.listen(0, "127.0.0.1", () => fs.writeSync(1, `port ${server.address().port}\n`));
