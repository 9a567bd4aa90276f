"""Recognises a function in another build of a program."""

import posixpath
import re
from collections import defaultdict
from functools import cache

from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.symbols import NameSource
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording

_COMPILER_SUFFIX = re.compile(
    r"(?:\.(?:isra|part|constprop|cold|lto_priv|llvm|localalias|__uniq|specialized)(?:\.\d+)?"
    r"| \[clone [^\]]*\]"
    r"|::h[0-9a-f]{16})+$"
)
_UNSTABLE_SUFFIX = any_runtime(lambda each: each.frames.unstable_suffix)
_LIBRARY_VERSION = re.compile(r"(?:-[\d.]+)?\.so[\d.]*$")


def unchanged_modules(a: Recording, b: Recording) -> set[str]:
    """The names of modules that are the same file in both, so that addresses can be compared."""
    in_a, in_b = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for recording, builds in ((a, in_a), (b, in_b)):
        for module, _ in recording.modules():
            builds[module.name].add(module.build_id)
    return {n for n, ids in in_a.items() if ids == in_b.get(n) and (a is b or "" not in ids)}


def stable_label(label: Label, unchanged: set[str]) -> Label:
    """The label without what a rebuild changes: addresses, lines, folders and compilers' suffixes.

    The module goes too, since the two builds of a program often have different file names.
    """
    if not label.is_code:
        return label
    if not label.named:
        if label.module in unchanged:
            return Label(label.function, kind=label.kind, named=False)
        return Label(f"{_unversioned(label.module)} (unnamed code)", kind=label.kind, named=False)
    if label.kind == "managed":
        return Label(label.function, kind=label.kind, file=posixpath.basename(label.file or ""))
    function = _COMPILER_SUFFIX.sub("", label.function)
    if stamped := _UNSTABLE_SUFFIX.fullmatch(function):
        function = next(filter(None, stamped.groups()))
    return Label(function, kind=label.kind)


class Matching:
    """`stable_label` for two recordings, whose files may be renamed or differently stripped."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self._unchanged = unchanged_modules(a, b)
        in_a, in_b = _name_sources(a), _name_sources(b)
        self._renamed = _renamed(in_a.keys() - in_b.keys(), in_b.keys() - in_a.keys())
        in_a = {self._renamed.get(name, name): source for name, source in in_a.items()}
        # Names, or inlined functions, that only one side has would all look new.
        differing = {name for name in in_a.keys() & in_b.keys() if in_a[name] != in_b[name]}
        self.uneven = {name for name in differing if NameSource.DYNSYM in (in_a[name], in_b[name])}
        """The modules that are stripped on one side. Each counts as one function."""
        self.recordings = [self._without_inlining(each, differing) for each in (a, b)]
        """Use these in place of A and B."""
        self.label = cache(self._label)

    def module(self, name: str) -> str:
        """What a module of either side is called in the comparison."""
        name = _unversioned(name)
        return self._renamed.get(name, name)

    def is_lumped(self, label: Label) -> bool:
        """Whether a function cannot be told from the others of its module."""
        by_address = label.module in self._unchanged
        return self.module(label.module) in self.uneven or not (label.named or by_address)

    def _without_inlining(self, recording: Recording, names: set[str]) -> Recording:
        ids = [module.id for module, _ in recording.modules() if self.module(module.name) in names]
        return recording.without_inlining(ids) if ids else recording

    def _label(self, label: Label) -> Label:
        if not label.is_code or not self.is_lumped(label):
            return stable_label(label, self._unchanged)
        module = self.module(label.module)
        if module in self.uneven:
            return Label(f"{module} (all code)", kind=label.kind, named=False)
        return stable_label(label._replace(module=module), set())


def _unversioned(module: str) -> str:
    return _LIBRARY_VERSION.sub(".so", module)


def _name_sources(recording: Recording) -> dict[str, NameSource]:
    """Where the names come from, for each native module that is on some stack."""
    used = set(recording.frames.module.tolist())
    sources: dict[str, NameSource] = {}
    for module, source in recording.modules():
        if module.id in used and module.kind in (ModuleKind.NATIVE, ModuleKind.INTERPRETER):
            name = _unversioned(module.name)
            sources[name] = max(source, NameSource.DYNSYM, sources.get(name, source))
    return sources


def _renamed(only_a: set[str], only_b: set[str]) -> dict[str, str]:
    """B's name for A's program, if each has one that the other lacks, as app-1.4 and app-1.5."""
    programs = [
        [name for name in only if not name.endswith((".so", "]"))] for only in (only_a, only_b)
    ]
    return dict(zip(*programs, strict=True)) if all(len(each) == 1 for each in programs) else {}
