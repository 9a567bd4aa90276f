"""One program in nine languages. For each number that it reads, it builds that many trees of 1,023
nodes, keeps the latest 64, and prints a line."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.integration.gc import churn, observing
from tests.integration.runtimes.interpreters import python, ruby

_OCAML = """
type tree = Leaf | Node of tree * tree
let rec build depth = if depth = 0 then Leaf else Node (build (depth - 1), build (depth - 1))
let kept = Array.make 64 Leaf
let next = ref 0
let () = while true do
  for _ = 1 to read_int () do incr next; kept.(!next land 63) <- build 10 done;
  print_newline ()
done
"""
_BOEHM = """
#include <gc.h>
#include <stdio.h>
void **volatile kept[64];
void **build(int depth) {
    void **node = GC_MALLOC(2 * sizeof(void *));
    if (depth) node[0] = build(depth - 1), node[1] = build(depth - 1);
    return node;
}
int main(void) {
    GC_INIT();
    for (int trees, next = 0; scanf("%d", &trees) == 1; puts(""), fflush(stdout))
        while (trees--) kept[next++ % 64] = build(9);
}
"""
_RUBY = """
def build(depth) = depth == 0 ? [] : [build(depth - 1), build(depth - 1)]
kept, slot, $stdout.sync = [], 0, true
$stdin.each_line do |trees|
  Integer(trees).times { kept[(slot += 1) % 64] = build(9) }
  puts
end
"""
_PYTHON = """
import gc
gc.set_threshold(700)  # As up to 3.12. With 2,000 it would never collect.
def build(depth):
    return [build(depth - 1), build(depth - 1)] if depth else []
kept, slot = [None] * 64, 0
while True:
    for slot in range(slot + 1, slot + 1 + int(input())):
        kept[slot % 64] = build(9)
    print(flush=True)
"""
_ERLANG = """
-module(trees).
-export([main/0]).
build(0) -> leaf;
build(Depth) -> {build(Depth - 1), build(Depth - 1)}.
grow(0, Kept) -> Kept;
grow(I, Kept) -> grow(I - 1, queue:in(build(10), queue:drop(Kept))).
serve(Kept) ->
    {ok, [Trees]} = io:fread("", "~d"),
    Next = grow(Trees, Kept),
    io:nl(),
    serve(Next).
main() -> serve(queue:from_list(lists:duplicate(64, leaf))).
"""
_MONO = """
class Trees {
    public Trees left, right;
    static Trees[] kept = new Trees[64];
    static Trees Build(int depth) =>
        depth == 0 ? null : new Trees { left = Build(depth - 1), right = Build(depth - 1) };
    static void Main() {
        for (int next = 0;; System.Console.WriteLine())
            for (int i = int.Parse(System.Console.ReadLine()); i > 0; i--)
                kept[next++ % 64] = Build(10);
    }
}
"""
_GO = """
package main
import "fmt"
type tree struct{ left, right *tree }
var kept [64]*tree
func build(depth int) *tree {
    if depth == 0 { return nil }
    return &tree{build(depth - 1), build(depth - 1)}
}
func main() {
    for trees, next := 0, 0; ; fmt.Println() {
        if _, err := fmt.Scan(&trees); err != nil { return }
        for end := next + trees; next < end; next++ { kept[next%64] = build(10) }
    }
}
"""
_JAVA = """
record Trees(Trees left, Trees right) {
    static Trees[] kept = new Trees[64];
    static int next;
    static Trees build(int depth) {
        return depth == 0 ? null : new Trees(build(depth - 1), build(depth - 1));
    }
    public static void main(String[] arguments) {
        for (var input = new java.util.Scanner(System.in);; System.out.println())
            for (int i = input.nextInt(); i > 0; i--) kept[next++ % 64] = build(10);
    }
}
"""
_NODE = """
const kept = [], build = (depth) => depth && { left: build(depth - 1), right: build(depth - 1) };
let next = 0;
require("readline").createInterface(process.stdin).on("line", (trees) => {
  for (let i = Number(trees); i > 0; i--) kept[next++ % 64] = build(10);
  console.log();
});
"""

Command = list[str | Path]


class Workload(NamedTuple):
    title: str
    prepare: Callable[[Path], Command]
    """Builds it in a folder."""
    ugc_language: str | None = None
    """If this build has the USDT markers that bcc's ugc needs."""


def _saved(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def _ocaml(version: int, folder: Path) -> Command:
    return [observing.ocaml(folder, version, "trees.ml", _OCAML)]


def _erlang(folder: Path) -> Command:
    return churn.erlang(folder, 27, "main", source=_saved(folder / "trees.erl", _ERLANG))


def _mono(folder: Path) -> Command:
    return churn.mono(folder, source=_saved(folder / "Trees.cs", _MONO))


def _boehm(folder: Path) -> Command:
    return [observing.boehm(folder, source=_saved(folder / "trees.c", _BOEHM))]


def _go(folder: Path) -> Command:
    return churn.go(folder, "latest", source=_saved(folder / "trees.go", _GO))


def _java(folder: Path) -> Command:
    flags = ["-XX:+UseG1GC", "-Xms256m", "-Xmx256m"]
    return churn.java(folder, flags, source=_saved(folder / "Trees.java", _JAVA))


def _node(folder: Path) -> Command:
    """It must not collect between its turns, or shrink its heap while it waits."""
    flags = ["--no-minor-gc-task", "--no-memory-reducer", "--min-semi-space-size=16"]
    return churn.node(flags, source=_saved(folder / "trees.cjs", _NODE))


WORKLOADS = [
    Workload("OCaml 4.13", partial(_ocaml, 4)),
    Workload("OCaml 5.3", partial(_ocaml, 5)),
    Workload("Erlang 27", _erlang),
    Workload("Mono 6.8", _mono),
    Workload("Boehm 8.2", _boehm),
    Workload("Ruby 3.1", lambda _: [ruby("3.1"), "-e", _RUBY], "ruby"),
    Workload("Ruby 3.4", lambda _: [ruby("3.4"), "-e", _RUBY]),
    Workload("CPython 3.11", lambda _: [python(11), "-c", _PYTHON], "python"),
    Workload("CPython 3.14", lambda _: [python(14), "-c", _PYTHON]),
    Workload("Go 1.26", _go),
    Workload("HotSpot 17", _java, "java"),
    Workload("Node 20", _node),
]
