"""The dashboard as one file, which runs its own script and style and can reach nothing else.

An inline script cannot import, so the modules are joined here. That takes two forms alone, to
which the linter holds them: `import { a, b } from "./x.js";` and `export` before a declaration.
"""

import base64
import gzip
import hashlib
import posixpath
import re

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function|function\*?|class|const) (\w+))", re.MULTILINE)
_STYLESHEET = re.compile(r' *<link rel="stylesheet" href="web/([^"]+)" />\n')
_SCRIPT = re.compile(r'<script type="module" src="web/([^"]+)"></script>')


def single_page(assets: dict[str, str], packed: bytes) -> str:
    page = assets["index.html"]
    style = "".join(assets[name] for name in _STYLESHEET.findall(page))
    head, entry, tail = _SCRIPT.split(_STYLESHEET.sub("", page))
    script = joined_script(assets, entry)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # In base64, no name from the profile can end the element.
    data = base64.b64encode(gzip.compress(packed, 3, mtime=0)).decode()
    return (
        f'{head}<meta http-equiv="Content-Security-Policy" content="{policy}" />\n'
        f"<style>{style}</style>\n"
        f'<script type="application/octet-stream" id="snapshot">{data}</script>\n'
        f'<script type="module">{script}</script>{tail}'
    )


def joined_script(assets: dict[str, str], entry: str) -> str:
    """A module with all that it imports."""
    modules: dict[str, str] = {}
    _link(assets, entry, modules)
    return "const modules = {};\n" + "".join(modules.values())


def _link(assets: dict[str, str], name: str, modules: dict[str, str]) -> None:
    """Add a module after those that it imports."""
    if name in modules:
        return

    def bind(match: re.Match[str]) -> str:
        imported = posixpath.normpath(posixpath.join(posixpath.dirname(name), match[2]))
        _link(assets, imported, modules)
        return f'const {match[1]} = modules["{imported}"];'

    source = _IMPORT.sub(bind, assets[name])
    exports = ", ".join(exported for _, exported in _EXPORT.findall(source))
    body = _EXPORT.sub(r"\1", source)
    modules[name] = f'modules["{name}"] = (() => {{\n{body}\nreturn {{ {exports} }};\n}})();\n'


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
