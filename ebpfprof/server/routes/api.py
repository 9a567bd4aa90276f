"""`/api/NAME`: the dashboard's documents, as JSON or packed."""

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from ebpfprof.dashboard import documents
from ebpfprof.dashboard.discovery import modules_of
from ebpfprof.dashboard.packing import Document, pack, to_json
from ebpfprof.dashboard.parameters import selection_of
from ebpfprof.server.site import Site

PACKED = "application/octet-stream"


def reply(document: Document) -> Response:
    if request.headers.get("Accept") == PACKED:
        return Response(pack(document), mimetype=PACKED)
    return Response(to_json(document), mimetype="application/json")


def blueprint(site: Site) -> Blueprint:
    routes = Blueprint("api", __name__)
    modules = modules_of(documents)

    @routes.get("/api/<name>")
    def answer(name: str) -> Response:
        if name not in modules:
            raise NotFound(f"There is no such document. Use one of: {', '.join(modules)}.")
        with site.reading() as recording:
            selection = selection_of(recording, request.args)
            document = modules[name].document(recording, selection, request.args)
        if name == "summary":
            document["has_baseline"] = site.has_baseline
        return reply(document)

    return routes
