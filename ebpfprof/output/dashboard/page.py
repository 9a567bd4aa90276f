"""The dashboard's HTML page, as the server sends it and as one self-contained file.

Modules import each other as `#web/NAME.js`, and each page has an import map that resolves those.
"""

import base64
import gzip
import hashlib
import json
from pathlib import Path

from ebpfprof.output.dashboard.packing import Document, pack

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}

# A wheel has web/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
WEB = _PACKAGE / "web" if (_PACKAGE / "web").is_dir() else _PACKAGE.parent / "web"
ASSETS = {
    path.relative_to(WEB).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(WEB.rglob("*"))
    if path.suffix in MEDIA_TYPES
}
"""Read on import, because the server may lose access to the files when it gives up root."""

_MODULES = [name for name in ASSETS if name.endswith(".js")]
_STYLESHEETS = ("theme.css", "layout.css", "parts.css", "views.css")
_SERVED_IMPORT_MAP = json.dumps({"imports": {"#web/": "./web/"}})
_BASE_POLICY = (
    "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'"
)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _hash_source(inline: str) -> str:
    return f"'sha256-{_base64(hashlib.sha256(inline.encode()).digest())}'"


SERVED_POLICY = (
    f"{_BASE_POLICY}; script-src 'self' {_hash_source(_SERVED_IMPORT_MAP)}; style-src 'self'; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def served_page() -> str:
    # Without preloading, each level of imports would cost a round trip.
    preloaded = (name for name in _MODULES if not name.startswith(("offline", "diff/")))
    return _page(
        f'<script type="importmap">{_SERVED_IMPORT_MAP}</script>',
        *(f'<link rel="stylesheet" href="web/{name}" />' for name in _STYLESHEETS),
        *(f'<link rel="modulepreload" href="web/{name}" />' for name in preloaded),
        '<script type="module" src="web/main.js"></script>',
    )


def standalone_page(snapshot: Document) -> bytes:
    """A page that holds its code and data. Its policy forbids it to load anything else."""
    urls = {
        f"#web/{name}": f"data:text/javascript;base64,{_base64(ASSETS[name].encode())}"
        for name in _MODULES
    }
    import_map, entry = json.dumps({"imports": urls}), 'import "#web/main.js";'
    style = "".join(ASSETS[name] for name in _STYLESHEETS)
    scripts = f"data: {_hash_source(import_map)} {_hash_source(entry)}"
    policy = f"{_BASE_POLICY}; script-src {scripts}; style-src {_hash_source(style)}"
    # In base64, no name from the profile can end the element.
    data = _base64(gzip.compress(pack(snapshot), 3, mtime=0))
    return _page(
        f'<meta http-equiv="Content-Security-Policy" content="{policy}" />',
        f"<style>{style}</style>",
        f'<script type="application/octet-stream" id="snapshot">{data}</script>',
        f'<script type="importmap">{import_map}</script>',
        f'<script type="module">{entry}</script>',
    ).encode()


def _page(*resources: str) -> str:
    return ASSETS["index.html"].replace("<!-- resources -->", "\n".join(resources))
