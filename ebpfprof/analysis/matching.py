"""Recognises a function in another build of a program."""

import posixpath
import re

from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording

_COMPILER_SUFFIX = re.compile(
    r"(?:\.(?:isra|part|constprop|cold|lto_priv|llvm|localalias|__uniq|specialized)(?:\.\d+)?"
    r"| \[clone [^\]]*\]"
    r"|::h[0-9a-f]{16})+$"
)
_OCAML_STAMP = re.compile(r"^((?:caml)?[A-Z]\w*(?:\.|__)[\w.']+?)_\d+$")
_LIBRARY_VERSION = re.compile(r"(?:-[\d.]+)?\.so[\d.]*$")


def unchanged_modules(a: Recording, b: Recording) -> set[str]:
    """The names of modules that are the same file in both, so that addresses can be compared."""

    def builds(recording: Recording) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for module, _ in recording.modules():
            found.setdefault(module.name, set()).add(module.build_id)
        return found

    in_a, in_b = builds(a), builds(b)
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
        module = _LIBRARY_VERSION.sub(".so", label.module)
        return Label(f"{module} (unnamed code)", kind=label.kind, named=False)
    if label.kind == "managed":
        return Label(label.function, kind=label.kind, file=posixpath.basename(label.file or ""))
    function = _OCAML_STAMP.sub(r"\1", _COMPILER_SUFFIX.sub("", label.function))
    return Label(function, kind=label.kind)
