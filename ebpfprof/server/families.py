"""What the modules of `metrics` share."""

from collections.abc import Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.common.text import printable

LONGEST_LABEL = 200


def label_value(name: str) -> str:
    """Of a name that comes from a target."""
    return printable(name)[:LONGEST_LABEL]


def counters(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """A series for each value of one label."""
    return _filled(CounterMetricFamily(name, meaning, labels=[label]), values)


def gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """A series for each value of one label."""
    return _filled(GaugeMetricFamily(name, meaning, labels=[label]), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for key, value in values.items():
        family.add_metric([key], value)
    return family
