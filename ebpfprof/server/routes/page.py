"""The dashboard's own files, served from memory."""

from pathlib import PurePosixPath

from flask import Blueprint, Response
from werkzeug.exceptions import NotFound

from ebpfprof.output.dashboard.page import ASSETS, MEDIA_TYPES, served_page
from ebpfprof.server.state import ServerState


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("page", __name__)
    assets = ASSETS | {"index.html": served_page()}

    @routes.get("/")
    def index() -> Response:
        return asset("index.html")

    @routes.get("/web/<path:name>")
    def asset(name: str) -> Response:
        if name not in assets:
            raise NotFound
        return Response(assets[name], mimetype=MEDIA_TYPES[PurePosixPath(name).suffix])

    return routes
