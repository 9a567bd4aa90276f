"""The dashboard's HTML page, as the server sends it and as one self-contained file.

Modules import each other as `#web/NAME.js`, which an import map resolves to `data:` URLs. The
served page does so too: a request for each module would delay it by 0.1 to 0.3 s.
"""

import base64
import gzip
import hashlib
import json
import secrets
from pathlib import Path

from ebpfprof.output.dashboard.export import Snapshot
from ebpfprof.output.dashboard.packing import pack

# A wheel has web/ inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).resolve().parents[2]
WEB = _PACKAGE / "web" if (_PACKAGE / "web").is_dir() else _PACKAGE.parent / "web"
ASSETS = {
    path.relative_to(WEB).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(WEB.rglob("*"))
    if path.suffix in (".html", ".css", ".js")
}
"""Read on import, because the server may lose access to the files when it gives up root."""

_STYLESHEETS = ("theme.css", "layout.css", "parts.css", "views.css")
BASE_POLICY = (
    "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; "
    "require-trusted-types-for 'script'"
)


def served_page() -> tuple[str, str]:
    """Returns the page, and what it needs in its Content-Security-Policy beyond `BASE_POLICY`."""
    nonce = secrets.token_hex(16)
    links = "".join(f'<link rel="stylesheet" href="web/{name}" />' for name in _STYLESHEETS)
    return _page(nonce, links), f"script-src 'nonce-{nonce}'; style-src 'self'; connect-src 'self'"


def standalone_page(snapshot: Snapshot) -> bytes:
    # In base64, no name from the profile can end the element. Nor can it contain its own hash.
    data = base64.b64encode(gzip.compress(pack(snapshot), 3, mtime=0))
    nonce = hashlib.sha256(data).hexdigest()
    policy = f"{BASE_POLICY}; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    return _page(
        nonce,
        f'<meta http-equiv="Content-Security-Policy" content="{policy}" />',
        f'<style nonce="{nonce}">{"".join(ASSETS[name] for name in _STYLESHEETS)}</style>',
        f'<script type="application/octet-stream" id="snapshot">{data.decode()}</script>',
    ).encode()


def _page(nonce: str, *head: str) -> str:
    """Imported modules inherit the nonce, so the policy need not allow every `data:` script."""
    imports = {f"#web/{name}": _data_url(name) for name in ASSETS if name.endswith(".js")}
    scripts = (
        f'<script type="importmap" nonce="{nonce}">{json.dumps({"imports": imports})}</script>',
        f'<script type="module" nonce="{nonce}">import "#web/main.js";</script>',
    )
    return ASSETS["index.html"].replace("<!-- resources -->", "\n".join((*head, *scripts)))


def _data_url(module: str) -> str:
    source = f"{ASSETS[module]}//# sourceURL=web/{module}"  # names it in stack traces
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
