"""Compile what the package carries besides Python: the BPF objects and the demo program.

Run as a script it updates the checkout; the wheel's build hook calls it for a folder of its own.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
CLANG = os.environ.get("CLANG", "clang")
COMMON_FLAGS = ["-Wall", "-Werror", "-O2", "-g", f"-ffile-prefix-map={REPOSITORY}=."]
BPF_FLAGS = ["--target=bpfel", "-mcpu=v3", "-nostdinc", "-Ibpf", "-c"]
DEMO_FLAGS = ["-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-fasynchronous-unwind-tables"]


def needs_zig() -> bool:
    return shutil.which(CLANG) is None


def compiler(*zig_arguments: str) -> list[str]:
    """clang, or else the copy of clang inside the ziglang package."""
    if not needs_zig():
        return [CLANG]
    if importlib.util.find_spec("ziglang") is None:
        sys.exit("No C compiler for BPF was found.\nInstall clang, or run `pip install ziglang`.")
    return [sys.executable, "-m", "ziglang", *zig_arguments]


def is_stale(output: Path, sources: Path) -> bool:
    inputs = [Path(__file__), *(path for path in sources.rglob("*") if path.suffix in (".c", ".h"))]
    return not output.exists() or output.stat().st_mtime < max(p.stat().st_mtime for p in inputs)


def compile_file(command: list[str], source: Path, output: Path) -> None:
    """The output appears whole or not at all, so a profiler that starts meanwhile can load it."""
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_name(f".{os.getpid()}.{output.name}")
    relative = source.relative_to(REPOSITORY)
    if subprocess.call([*command, *COMMON_FLAGS, relative, "-o", partial], cwd=REPOSITORY):
        sys.exit(f"{relative} did not compile.")
    partial.replace(output)


def compile_all(package: Path) -> Iterator[Path]:
    """Bring every compiled file under the folder `package` up to date, and yield its path."""
    for source in sorted(REPOSITORY.glob("bpf/probes/*.bpf.c")):
        output = package / "capture/kernel/objects" / source.with_suffix(".o").name
        if is_stale(output, REPOSITORY / "bpf"):
            compile_file([*compiler("clang"), *BPF_FLAGS], source, output)
        yield output
    for source in sorted(REPOSITORY.glob("demo/*.c")):
        output = package / "demo" / source.stem
        if is_stale(output, source.parent):
            command = compiler("cc", "--target=x86_64-linux-gnu", "-fno-sanitize=all")
            compile_file([*command, *DEMO_FLAGS], source, output)
        yield output


if __name__ == "__main__":
    list(compile_all(REPOSITORY / "ebpfprof"))
