"""How a language runtime declares itself, and how the rest of ebpfprof finds it.

Each package in `ebpfprof.runtimes` defines `RUNTIME` in its `__init__.py`. Every process imports
those, so they import nothing but this module. docs/adding-a-runtime.md lists the other modules
that a package may have.
"""

import functools
import importlib
import importlib.util
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from types import ModuleType

import msgspec

_PACKAGE = "ebpfprof.runtimes"

Environment = dict[bytes, bytes]


class Signature(msgspec.Struct, frozen=True):
    """What identifies a runtime in a binary."""

    marks: tuple[str, ...]
    """Symbols, or sections if they start with a dot. A binary with any of them has the runtime."""
    symbols: tuple[str, ...] = ()
    """Further symbols and sections to look up in a binary that has a mark."""
    texts: tuple[bytes, ...] = ()
    """Regular expressions with one group each. By default the first match is the version."""
    text_sections: tuple[str, ...] = (".rodata",)


class FrameNames(msgspec.Struct, frozen=True, kw_only=True):
    """Regular expressions for the names of a runtime's own functions, files and binaries."""

    functions: str = ""
    """Matches the start of its native functions' names."""
    modules: str = ""
    """Matches the start of its binaries' file names."""
    files: str = ""
    """Is found in the paths of its source files."""
    stubs: str = ""
    """Matches the start of the generated stubs through which compiled code calls the runtime."""
    allocator_wrappers: str = ""
    """Matches those wrappers of malloc and free whose names do not give them away."""
    waiting_functions: str = ""
    """Matches the native functions of its library through which a program waits."""
    program_files: str = ""
    """Is found in the source paths of native programs, whose binaries may have any name."""
    generated_files: str = ""
    """Matches the source file of compiler-made wrappers, which pprof exports leave out."""
    no_return_probe: str = ""
    """Matches the symbols of functions that a return probe would break."""
    border_labels: str = ""
    """Matches the labels that only mark the start or end of a stretch of its code."""
    unstable_suffix: str = ""
    """Matches a function whose name ends differently in each build. Its one group is the rest."""


class CodeMoving(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of whether a runtime copies its machine code: see docs/moved-code.md."""

    executables: str = ""
    """Matches the names of its stock executables, which move no code unless they are told to."""
    compilers: str = ""
    """Matches the names of binaries whose JIT compiler makes the same system calls as a mover."""
    program_mark: str = ""
    """The exported symbol or the section of a program that is large only because of the runtime."""
    switch: tuple[str, str] | None = None
    """An exported symbol, and a pattern for the argument or variable that makes it move code."""
    hidden_settings: str = ""
    """Matches the arguments that make it read further flags from a file."""


class Runtime(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """The name of its package, and its name in `report --json`."""
    title: str
    """Its name as its users write it."""
    signature: Signature
    needs: str | None = None
    """The flags or variables that its frames need, as the report and `doctor` name them."""
    prepare_environment: Callable[[Environment], None] | None = None
    """Adds what it `needs` to the environment of any command that `ebpfprof run` starts."""
    perf_map_rewrites: tuple[tuple[str, str], ...] | None = None
    """Only if it writes a perf map: substitutions that turn the names there into those that its
    users write. A tab in the result separates the function from its file."""
    launchers: dict[str, str] = {}
    """For each of its launcher scripts, a glob for the executable, from the script's folder."""
    opened_libraries: dict[str, str] = {}
    """An executable that links to a key will dlopen the value, a path from its own folder."""
    global_lock: str | None = None
    """What its users call the lock that lets only one of their threads run, such as GIL."""
    gc_programs: tuple[str, ...] = ()
    """Its own programs in the `gc` BPF object, which are loaded only if it turns up."""
    heap_files: str = ""
    """Is found in the paths of mapped files, other than binaries, that its heap's reader needs."""
    line_remedy: str = ""
    """A clause on how to learn the line that allocates a leak's objects."""
    dbg_packages: str = ""
    """Matches Debian's packages whose symbols are in GROUP-dbg, and not in NAME-dbgsym."""
    frames: FrameNames = FrameNames()
    code_moving: CodeMoving = CodeMoving()

    @property
    def lock_frame(self) -> str:
        """The name of the frame that stands for a wait for the global lock."""
        return f"[{self.global_lock}]"

    def has_part(self, name: str) -> bool:
        return importlib.util.find_spec(f"{_PACKAGE}.{self.name}.{name}") is not None

    def part(self, name: str) -> ModuleType | None:
        """Imports one module of its package. None if the package has no such module."""
        module = f"{_PACKAGE}.{self.name}.{name}"
        return importlib.import_module(module) if self.has_part(name) else None


@functools.cache
def all_runtimes() -> dict[str, Runtime]:
    """By name, in alphabetical order."""
    packages = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return {p.name: importlib.import_module(f"{_PACKAGE}.{p.name}").RUNTIME for p in packages}


def all_parts(name: str) -> list[ModuleType]:
    """Imports this module of every runtime that has it."""
    return [part for runtime in all_runtimes().values() if (part := runtime.part(name))]


def any_runtime(pattern_of: Callable[[Runtime], str], *others: str) -> re.Pattern[str]:
    """Joins one regular expression from each runtime, and the others, as alternatives."""
    patterns = filter(None, [*map(pattern_of, all_runtimes().values()), *others])
    return re.compile("|".join(patterns) or "(?!)")


def prepared_environment(given: Environment) -> Environment:
    """Returns a copy with the flags that any runtime needs to show its frames."""
    environment = dict(given)
    for runtime in all_runtimes().values():
        if runtime.prepare_environment:
            runtime.prepare_environment(environment)
    return environment


def add_flags(variable: str, flags: Sequence[str], environment: Environment) -> None:
    """Puts the missing flags first, so that the user's own flags override them."""
    given = os.fsdecode(environment.get(variable.encode(), b""))
    missing = [flag for flag in flags if flag not in given]
    environment[variable.encode()] = os.fsencode(" ".join(filter(None, [*missing, given])))
