"""`/api/NAME`: the dashboard's documents, as JSON or packed."""

from functools import partial

from flask import Blueprint, Response, request
from msgspec.structs import replace
from werkzeug.exceptions import NotFound

from ebpfprof.output.dashboard.documents import DOCUMENTS
from ebpfprof.output.dashboard.documents.overview import Summary
from ebpfprof.output.dashboard.packing import pack, to_json
from ebpfprof.output.dashboard.parameters import number, selection_of
from ebpfprof.server.state import ServerState

PACKED = "application/octet-stream"


def reply(document: object) -> Response:
    if request.headers.get("Accept") == PACKED:
        return Response(pack(document), mimetype=PACKED)
    return Response(to_json(document), mimetype="application/json")


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("api", __name__)

    @routes.get("/api/<name>")
    def answer(name: str) -> Response:
        if name not in DOCUMENTS:
            raise NotFound(f"There is no such document. Use one of: {', '.join(DOCUMENTS)}.")
        if page := request.args.get("page"):
            state.live_pages.add(page)
        with state.reading() as present:
            present.as_of(number(request.args, "shown"))  # Keeps a paused page's moment in use.
            recording = present.as_of(number(request.args, "until"))
            selection = selection_of(recording, request.args)
            document = DOCUMENTS[name].document(recording, selection, request.args)
            if isinstance(document, Summary):
                recording.remember()  # A live page's other requests stop at this moment.
                document = replace(
                    document, has_baseline=state.has_baseline, has_switches=bool(state.switch)
                )
        response = reply(document)
        response.headers["Recording-Started"] = str(recording.run.started_unix_ns)
        if page := request.args.get("left"):
            response.call_on_close(partial(state.live_pages.remove, page))
        return response

    return routes
