// Makes a logger for each request.
const debug = require("debug");

function handle(number) {
  const log = debug("shop:request"); // leaks
  log("request %d", number);
}

let requests = 0;
setInterval(() => {
  for (let i = 0; i < 20; i++) handle(requests++);
}, 20);
console.log("ready");
