"""`/metrics`, which anyone may read. It is computed at most once per commit of the recording."""

from dataclasses import dataclass

from flask import Blueprint, Response
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from werkzeug.exceptions import ServiceUnavailable

from ebpfprof.analysis.results import Results
from ebpfprof.common.errors import UserError
from ebpfprof.server import metrics
from ebpfprof.server.metrics.family import Families, counter, gauge
from ebpfprof.server.push import Pusher
from ebpfprof.server.state import ServerState

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

Counts = dict[tuple[int, str, tuple[str, ...]], float]


@dataclass
class _Scrape(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _keep_rising(families: list[Metric], run: int, before: Counts) -> Counts:
    """Raises each counter to its value `before`, since Prometheus takes a fall for a restart.

    One can fall when time moves to another label, as when a binary turns out to be an interpreter.
    """
    counts: Counts = {}
    for family in families:
        for index, sample in enumerate(family.samples if family.type == "counter" else ()):
            series = run, sample.name, tuple(sample.labels.values())
            counts[series] = max(sample.value, before.get(series, 0))
            family.samples[index] = sample._replace(value=counts[series])
    return counts


def _push_families(pusher: Pusher, now_ns: int) -> Families:
    yield counter("pushes", "Profiles for --push.", pusher.outcomes, "outcome")
    yield gauge("push_spool_bytes", "The profile that is being tried.", pusher.waiting_bytes)
    behind = max(now_ns - pusher.sent_until_ns, 0) / 1e9
    yield gauge("push_backlog_seconds", "How far the pushes are behind the store.", behind)


def blueprint(state: ServerState) -> Blueprint:
    routes = Blueprint("metrics", __name__)
    settings = state.listener.settings
    revision, text = -1, b""
    counts: Counts = {}

    @routes.get("/metrics")
    def scrape() -> Response:
        nonlocal revision, text, counts
        try:
            with state.reading() as recording:
                if recording.revision != revision:
                    run = recording.latest_run()
                    found = list(metrics.families(Results(run), settings.metrics_functions))
                    counts = _keep_rising(found, recording.resumed.time_ns, counts)
                    found += _push_families(state.pusher, run.duration_ns) if state.pusher else ()
                    revision, text = recording.revision, generate_latest(_Scrape(found))
        except UserError:
            # Its text names the file.
            raise ServiceUnavailable("The recording cannot be read.") from None
        return Response(text, content_type=TEXT_FORMAT)

    return routes
