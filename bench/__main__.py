"""Runs benchmarks, and rewrites their rows and methods in docs/performance.md.

A benchmark is a module here with `TITLE` and `measure(folder) -> Iterator[Figure]`. Its docstring
is its method.
"""

import argparse
import importlib
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType

import bench
from bench.page import Page, row

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
_FIRST = ("unwinding", "against_perf", "heap", "interpreters", "gc")


def benchmarks() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules(bench.__path__) if found.name[0] != "_"]
    modules = {name: importlib.import_module(f"bench.{name}") for name in (*_FIRST, *names)}
    return {name: module for name, module in modules.items() if hasattr(module, "measure")}


def measured_rows(name: str, module: ModuleType) -> list[str]:
    rows = []
    with tempfile.TemporaryDirectory(prefix="ebpfprof-bench-") as folder:
        for figure in module.measure(Path(folder)):
            rows.append(row(name, figure))
            print(rows[-1], flush=True)
    return rows


def main() -> None:
    known = benchmarks()
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to rewrite")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(known)}")
    failed = []
    for name in arguments.names or known:
        try:
            rows = measured_rows(name, known[name])
        except Exception:  # The others take too long to be lost with it.
            traceback.print_exc()
            failed.append(name)
            continue
        page = Page.parse(arguments.page.read_text() if arguments.page.exists() else "")
        page.rows[name] = rows
        page.methods[name] = f"**{known[name].TITLE}.** {(known[name].__doc__ or '').strip()}"
        arguments.page.write_text(page.text(known))
    if failed:
        sys.exit(f"Failed, and left as they were on the page: {', '.join(failed)}")


if __name__ == "__main__":
    main()
