"""The dashboard's own files, served from memory."""

from pathlib import PurePosixPath

from flask import Blueprint, Response
from werkzeug.exceptions import NotFound

from ebpfprof.output.dashboard.assets import MEDIA_TYPES, read_assets
from ebpfprof.output.dashboard.bundle import joined_script
from ebpfprof.server.site import Site


def blueprint(site: Site) -> Blueprint:
    routes = Blueprint("page", __name__)
    # Imports within imports cost a round trip each: a third of a second before the first query.
    assets = read_assets() | {"main.js": joined_script(read_assets(), "main.js")}

    @routes.get("/")
    def index() -> Response:
        return asset("index.html")

    @routes.get("/web/<path:name>")
    def asset(name: str) -> Response:
        if name not in assets:
            raise NotFound
        return Response(assets[name], mimetype=MEDIA_TYPES[PurePosixPath(name).suffix])

    return routes
