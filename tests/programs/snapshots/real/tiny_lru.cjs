// Keeps the last thousand answers.
const { lru } = require("tiny-lru");

const cache = lru(1000);

function locate(address) {
  if (cache.get(address) === undefined) cache.set(address, { city: `city of ${address}` }); // leaks
}

setInterval(() => {
  for (let i = 0; i < 100; i++) locate(`visitor-${Math.floor(Math.random() * 3000)}`);
}, 20);
console.log("ready");
