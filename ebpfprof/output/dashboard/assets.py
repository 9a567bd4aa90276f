"""The dashboard's HTML, CSS and JavaScript."""

import functools
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


@functools.cache
def read_assets() -> dict[str, str]:
    """Every file by its path in `web/`: inside the package in a wheel, beside it in a checkout."""
    root = _PACKAGE / "web" if (_PACKAGE / "web").is_dir() else _PACKAGE.parent / "web"
    return {
        path.relative_to(root).as_posix(): path.read_text(encoding="utf-8")
        for path in sorted(root.rglob("*"))
        if path.suffix in MEDIA_TYPES
    }
