"""From a linker's name for a function to the programmer's."""

import re
from collections.abc import Iterator

import pycxxfilt

from ebpfprof.worker.hooks import ask_runtimes

MAX_NAME = 1024
MAX_MANGLED = 8192

# Copies and pieces of one function that GCC and LLVM make.
_CLONE_SUFFIX = re.compile(
    r"(?:\.(?:isra|part|constprop|lto_priv|llvm|__uniq|__part|specialized|clone)\.\d+"
    r"|\.(?:cold|localalias)(?:\.\d+)?)+$"
)
_UNSCOPED = re.compile(r"_Z(?:GTt)?(?:St)?L?(?:(?:li)?(?=\d)|[a-z][a-zA-Z])")
_LENGTH = re.compile(r"B?(\d{1,4})")
_ABI_TAG = re.compile(r"\[abi:\w+\]")
_RUST_LEGACY = re.compile(r"_ZN(.+)17h[0-9a-f]{16}E(?:\..*)?")
_RUST_ESCAPE = re.compile(r"\$([A-Z]{1,2}|u[0-9a-f]{2,5})\$")
_RUST_CODES = dict(zip(("SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"), "@*&<>(),", strict=True))


def function_name(symbol: str) -> str:
    """The demangled name, without version, clone suffix, return type or parameter list."""
    if not symbol.startswith("@"):
        symbol = symbol.partition("@")[0]
    if name := ask_runtimes(lambda hooks: hooks.demangle(symbol[:MAX_NAME])):
        return limited(name)
    if "." in symbol:
        symbol = _CLONE_SUFFIX.sub("", symbol[:MAX_MANGLED]) or symbol
    if symbol.startswith(("_Z", "_R")) and len(symbol) < MAX_MANGLED:
        return limited(_rust_legacy(symbol) or _with_suffix(symbol) or symbol)
    return limited(symbol.removeprefix("__GI_") or symbol)  # glibc's aliases for its own use.


def limited(text: str) -> str:
    return text if len(text) <= MAX_NAME else text[: MAX_NAME - 1] + "…"


def _with_suffix(symbol: str) -> str | None:
    """A suffix that is left, such as `._omp_fn.0`, marks code of its own."""
    mangled, dot, suffix = symbol.partition(".")
    name = _demangled(mangled) if symbol.startswith("_R") else _cxx(mangled)
    return name and _ABI_TAG.sub("", name) + dot + suffix


def _demangled(mangled: str) -> str | None:
    try:
        return pycxxfilt.demangle(mangled)
    except ValueError:
        return None


def _cxx(mangled: str, depth: int = 0) -> str | None:
    # The types of the result and the parameters follow the name, so the shortest prefix that
    # demangles is the bare name. No text has to be parsed, operators and all.
    for end in _possible_ends(mangled):
        if name := _demangled(mangled[:end]):
            local = mangled.startswith("_ZZ") and depth < 8
            return _shorten_enclosing(mangled, name, depth) if local else name
    return _demangled(mangled)


def _possible_ends(mangled: str) -> Iterator[int]:
    if unscoped := _UNSCOPED.match(mangled):
        end = unscoped.end()
        is_operator = mangled[end - 2 : end] not in ("St", "li", "Tt") and mangled[end - 1] != "L"
        if end == 2 or not is_operator:
            end = _skip_identifier(mangled, end)
        while mangled[end : end + 1] == "B" and (after := _skip_identifier(mangled, end)) > end:
            end = after
        if mangled[end : end + 1] != "I":
            yield end
    end = 0
    while end := mangled.find("E", end) + 1:
        yield end


def _skip_identifier(mangled: str, at: int) -> int:
    length = _LENGTH.match(mangled, at)
    return length.end() + int(length[1]) if length else at


def _shorten_enclosing(mangled: str, name: str, depth: int) -> str:
    """`void f<int>(int)::Local::g` becomes `f<int>::Local::g`."""
    end = 3
    while (end := mangled.find("E", end + 1)) > 0:
        enclosing = "_Z" + mangled[3:end]
        if (full := _demangled(enclosing)) and name.startswith(full + "::"):
            return (_cxx(enclosing, depth + 1) or full) + name[len(full) :]
    return name


def _rust_legacy(symbol: str) -> str | None:
    if "17h" not in symbol or not (match := _RUST_LEGACY.fullmatch(symbol)):
        return None
    path = re.sub(r"(^|::)_\$", r"\1$", _demangled(f"_ZN{match[1]}E") or "")
    return _RUST_ESCAPE.sub(_rust_character, path.replace("..", "::"))


def _rust_character(escape: re.Match[str]) -> str:
    code = escape[1]
    character = chr(int(code[1:], 16)) if code[0] == "u" else _RUST_CODES.get(code, "\0")
    return character if character.isprintable() else escape[0]
