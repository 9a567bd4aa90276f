"""Generic code names no runtime, except in comments and in the lines that include its header."""

import ast
import re
from pathlib import Path

import pytest

from ebpfprof.common.runtimes import all_runtimes

ROOT = Path(__file__).parents[2]
RUNTIMES = all_runtimes().values()
# These are also a tree's node, a profile's hotspot and a font, so only their titles count.
AMBIGUOUS = {"node", "hotspot", "mono"}
WORDS = {
    *(word.lower() for each in RUNTIMES for word in (each.name, each.global_lock) if word),
    *("python", "py", "greenlet", "jvm", "java", "beam", "caml", "v8", "nodejs", "yjit"),
    *("goroutine", "pclntab", "gopclntab"),
} - AMBIGUOUS
TITLES = re.compile("|".join(rf"(?<!Sans )\b{each.title}\b" for each in RUNTIMES))
NOT_NAMES = re.compile(r"\.py\b|\bgo on\b")
DISPATCH = re.compile(r'^#include "runtimes/\w+\.h"$', re.MULTILINE)
FORCED = {
    "ebpfprof/capture/kernel/host.py": {"python"},  # `doctor` names the one that ebpfprof runs on.
    "ebpfprof/server/routes/pprof.py": {"go"},  # Scrapers expect the header X-Go-Pprof.
}


def code_of(path):
    """The source without comments and docstrings."""
    if path.suffix != ".py":
        return re.sub(r"/\*.*?\*/|(?<!:)//[^\n]*", "", path.read_text(), flags=re.DOTALL)
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


def runtimes_named(code):
    words = re.findall(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)\d*", NOT_NAMES.sub("", code))
    return {word.lower() for word in TITLES.findall(code)} | (WORDS & set(map(str.lower, words)))


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("state->is_python = RULE_GOROUTINE", {"python", "goroutine"}),
        ("GoFunctions(belongs_to_gvl, name_jvm_frames)", {"go", "gvl", "jvm"}),
        ('if title == "Node"', {"node"}),
        ("for node in hotspots(gone, agile)", set()),
    ],
)
def test_names_are_found_within_identifiers_and_strings(code, named):
    assert runtimes_named(code) == named


def test_no_macro_redefines_a_bpf_helper():
    sources = (path.read_text() for path in (ROOT / "bpf").rglob("*.[ch]"))
    assert re.findall(r"#\s*(?:define|undef)\s+bpf_\w+", "".join(sources)) == []


def test_no_generic_module_names_a_runtime():
    found = {}
    for folder in ("bpf", "ebpfprof", "web"):
        for path in (ROOT / folder).rglob("*"):
            name = str(path.relative_to(ROOT))
            if path.suffix in (".py", ".c", ".h", ".js") and not re.match(r"\w+/runtimes/", name):
                named = runtimes_named(DISPATCH.sub("", code_of(path))) - FORCED.get(name, set())
                found |= {name: named} if named else {}
    assert found == {}
