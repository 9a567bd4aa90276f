"""The Flask application: access rules, every route module, and errors as one line of text."""

from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from ebpfprof.common.errors import UserError
from ebpfprof.output.dashboard.discovery import modules_of
from ebpfprof.server import routes
from ebpfprof.server.access import Access
from ebpfprof.server.site import Site


def create_app(site: Site, owner_uid: int) -> Flask:
    app = Flask(__name__, static_folder=None, template_folder=None)
    Access(site.listener, owner_uid).guard(app)
    for module in modules_of(routes).values():
        app.register_blueprint(module.blueprint(site))

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(f"{error.description}\n", error.code, mimetype="text/plain")

    @app.errorhandler(UserError)
    def explain(error: UserError) -> Response:
        return Response(f"{error}\n", 400, mimetype="text/plain")

    return app
