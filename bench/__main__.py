"""Runs benchmarks, and rewrites their sections of docs/performance.md.

A benchmark is a module here with `TITLE` and `measure(folder) -> Iterator[Figure]`. Its docstring
is its method.
"""

import argparse
import importlib
import pkgutil
import re
import tempfile
from pathlib import Path
from types import ModuleType

import bench

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
_MET = {True: "yes", False: "**no**", None: ""}


def benchmarks() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules(bench.__path__) if found.name[0] != "_"]
    modules = {name: importlib.import_module(f"bench.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "measure")}


def section(name: str, module: ModuleType) -> str:
    lines = [f"## {module.TITLE}", "", f"`make bench ARGS={name}`", ""]
    lines += ["| Figure | ebpfprof | Peer | Target | Met |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory(prefix="ebpfprof-bench-") as folder:
        for figure in module.measure(Path(folder)):
            lines.append(f"| {' | '.join(figure[:4])} | {_MET[figure.met]} |")
            print(lines[-1], flush=True)
    return "\n".join([*lines, "", (module.__doc__ or "").strip(), ""])


def main() -> None:
    known = benchmarks()
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to rewrite")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {', '.join(unknown)}; there are {', '.join(known)}")
    for name in arguments.names or known:
        new = section(name, known[name])
        page = arguments.page.read_text() if arguments.page.exists() else ""
        parts = {part.partition("\n")[0]: part for part in re.split(r"(?m)^(?=## )", page) if part}
        parts[new.partition("\n")[0]] = new
        arguments.page.write_text("\n".join(part.rstrip() + "\n" for part in parts.values()))


if __name__ == "__main__":
    main()
