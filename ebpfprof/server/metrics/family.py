"""Builds metric families. Each name gets the prefix `ebpfprof_`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from ebpfprof.common.text import printable

LONGEST_LABEL = 200

Families = Iterator[Metric]


def label_value(name: str) -> str:
    """Makes a name from a target printable and short enough for a label."""
    return printable(name)[:LONGEST_LABEL]


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    values: float | Mapping[Any, float],
    *labels: str,
) -> Metric:
    """With labels, `values` is keyed by the value of the label, or by a tuple for several."""
    family = kind(f"ebpfprof_{name}", meaning, labels=labels)
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


counter, gauge = partial(_family, CounterMetricFamily), partial(_family, GaugeMetricFamily)
