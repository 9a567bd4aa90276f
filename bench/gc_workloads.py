"""Programs that do little but allocate: each builds trees, and keeps some of them for a while."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.gc import churn, observing

_OCAML = """
type tree = Leaf | Node of tree * tree
let rec build depth = if depth = 0 then Leaf else Node (build (depth - 1), build (depth - 1))
let kept = Array.make 64 Leaf
let () = for i = 1 to 18_000 do kept.(i land 63) <- build 10 done
"""
_BOEHM = """
#include <gc.h>
void **volatile kept[64];
void **build(int depth) {
    void **node = GC_MALLOC(2 * sizeof(void *));
    if (depth) node[0] = build(depth - 1), node[1] = build(depth - 1);
    return node;
}
int main(void) { GC_INIT(); for (int i = 0; i < 20000; i++) kept[i % 64] = build(9); }
"""
_RUBY = """
def build(depth) = depth == 0 ? [] : [build(depth - 1), build(depth - 1)]
kept = []
6000.times { |i| kept[i % 64] = build(9) }
"""
_PYTHON = """
def build(depth):
    return [build(depth - 1), build(depth - 1)] if depth else []
kept = [None] * 64
for i in range(3000):
    kept[i % 64] = build(9)
"""

Command = list[str | Path]


class Workload(NamedTuple):
    title: str
    prepare: Callable[[Path], Command]
    """Builds it in a folder. It should run for about a second."""
    ugc_language: str | None = None
    """If bcc's ugc can trace this build."""


def _ocaml(version: int, folder: Path) -> Command:
    return [observing.ocaml(folder, version, "trees.ml", _OCAML)]


def _boehm(folder: Path) -> Command:
    (folder / "trees.c").write_text(_BOEHM)
    return [observing.boehm(folder, source=folder / "trees.c")]


WORKLOADS = [
    Workload("OCaml 4.13", partial(_ocaml, 4)),
    Workload("OCaml 5.3", partial(_ocaml, 5)),
    Workload("Boehm", _boehm),
    Workload("Ruby 3.1", lambda _: [observing.ruby("3.1"), "-e", _RUBY], "ruby"),
    Workload("Ruby 3.4", lambda _: [observing.ruby("3.4"), "-e", _RUBY]),
    Workload("CPython 3.11", lambda _: [observing.python(11), "-c", _PYTHON], "python"),
    Workload("CPython 3.14", lambda _: [observing.python(14), "-c", _PYTHON]),
    Workload("Erlang 25", lambda folder: churn.erlang(folder, 25, "bench", "mix", 60_000)),
    Workload("Erlang 27", lambda folder: churn.erlang(folder, 27, "bench", "mix", 60_000)),
    Workload("Mono 6.8", lambda folder: churn.mono(folder, "1000", "0")),
    Workload("Go 1.19", lambda folder: churn.go(folder, "1.19", "800", "0")),
    Workload("Go 1.26", lambda folder: churn.go(folder, "latest", "800", "0")),
    Workload("HotSpot 17", lambda folder: churn.java(folder, ["-Xmx256m"], "2000")),
    Workload("Node 20", lambda _: churn.node([], "1500", "0")),
]
