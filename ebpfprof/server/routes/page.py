"""The dashboard's own files, served from memory."""

from pathlib import PurePosixPath

from flask import Blueprint, Response
from werkzeug.exceptions import NotFound

from ebpfprof.output.dashboard.page import ASSETS, served_page
from ebpfprof.server.access import POLICY
from ebpfprof.server.state import ServerState

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("page", __name__)

    @routes.get("/")
    def index() -> Response:
        page, allowed = served_page()
        return Response(page, headers={"Content-Security-Policy": f"{POLICY}; {allowed}"})

    @routes.get("/web/<path:name>")
    def asset(name: str) -> Response:
        if name not in ASSETS:
            raise NotFound
        return Response(ASSETS[name], mimetype=_MEDIA_TYPES[PurePosixPath(name).suffix])

    return routes
