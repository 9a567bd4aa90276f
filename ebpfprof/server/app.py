"""The Flask application: access rules, every route module, and errors as one line of text."""

import encodings.idna  # Werkzeug would import these two on first use.
import encodings.latin_1  # noqa: F401

import numpy.ma  # noqa: F401  # numpy.unique would import it on first use.
from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from ebpfprof.common.errors import UserError
from ebpfprof.output.dashboard.discovery import modules_of
from ebpfprof.server import routes
from ebpfprof.server.access import AccessControl
from ebpfprof.server.state import ServerState


def create_app(state: ServerState, owner_uid: int) -> Flask:
    app = Flask(__name__, static_folder=None, template_folder=None)
    AccessControl(state.listener, owner_uid).guard(app)
    for module in modules_of(routes).values():
        app.register_blueprint(module.blueprint(state))

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(f"{error.description}\n", error.code, mimetype="text/plain")

    @app.errorhandler(UserError)
    def explain(error: UserError) -> Response:
        return Response(f"{error}\n", 400, mimetype="text/plain")

    return app
