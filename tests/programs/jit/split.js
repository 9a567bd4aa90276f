// Spends 75% of its CPU time under heavy and 25% under light, for as many seconds as it is told.
function work(rounds) {
  let x = 1;
  for (let i = 0; i < rounds; i++) x = (Math.imul(x, 1103515245) + 12345) >> 2;
  return x;
}
function heavy() {
  return work(3000000) + 1;
}
function light() {
  return work(1000000) + 1;
}
function main(seconds) {
  while (process.cpuUsage().user < seconds * 1e6) {
    heavy();
    light();
  }
}
main(Number(process.argv[2]));
