"""`/export/FORMAT`: what `ebpfprof export` writes, as a download.

With `compare=1` and the parameters of `/api/diff`, `html` is what `ebpfprof diff -o` writes.
"""

import io
import re

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from ebpfprof.output import formats
from ebpfprof.output.dashboard.export import diff_snapshot
from ebpfprof.output.dashboard.page import standalone_page
from ebpfprof.output.dashboard.parameters import number, selection_of
from ebpfprof.output.formats import EXTENSIONS
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server.routes.api import sides
from ebpfprof.server.state import ServerState


def download(data: bytes, recording: Recording, selection: Selection, form: str) -> Response:
    """Sends an attachment, so that no export's script runs with this origin's rights."""
    name = re.sub(r"[^\w.-]", "_", f"{recording.path.stem}-{selection.profile}", flags=re.ASCII)
    return Response(
        data,
        mimetype="application/octet-stream",
        headers={"Content-Disposition": f'attachment; filename="{name}{EXTENSIONS[form][0]}"'},
    )


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("export", __name__)
    writers = {name: formats.load(name) for name in EXTENSIONS}

    @routes.get("/export/<name>")
    def export(name: str) -> Response:
        if name not in EXTENSIONS:
            raise NotFound(f"There is no such format. Use one of: {', '.join(EXTENSIONS)}.")
        if name == "html" and request.args.get("compare"):
            with sides(state, request.args) as (a, b):
                body = standalone_page(diff_snapshot(a, b))
                return download(body, b.recording, b.selection, name)
        with state.reading() as present:
            recording = present.as_of(number(request.args, "until"))
            selection, out = selection_of(recording, request.args), io.BytesIO()
            writers[name](recording, selection, out)
            return download(out.getvalue(), recording, selection, name)

    return routes
