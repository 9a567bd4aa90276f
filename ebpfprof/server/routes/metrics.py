"""`/metrics`, which anyone may read. It is computed at most once per commit of the recording."""

from collections.abc import Iterable

from flask import Blueprint, Response
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from werkzeug.exceptions import ServiceUnavailable

from ebpfprof.dashboard.discovery import modules_of
from ebpfprof.errors import UserError
from ebpfprof.server import metrics
from ebpfprof.server.site import Site

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def blueprint(site: Site) -> Blueprint:
    routes = Blueprint("metrics", __name__)
    modules = modules_of(metrics).values()
    settings = site.listener.settings
    revision, text = -1, b""

    @routes.get("/metrics")
    def scrape() -> Response:
        nonlocal revision, text
        try:
            with site.reading() as recording:
                if recording.revision != revision:
                    found = [f for module in modules for f in module.families(recording, settings)]
                    revision, text = recording.revision, generate_latest(_Families(found))
        except UserError:
            # Its text names the file.
            raise ServiceUnavailable("The recording cannot be read.") from None
        return Response(text, content_type=TEXT_FORMAT)

    return routes
