"""What a benchmark returns, and how paired runs are made."""

import statistics
from collections.abc import Callable
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    ours: str
    peer: str
    target: str
    met: bool | None
    """None where there is no target."""


def alternate(rounds: int, **sides: Callable[[], float]) -> dict[str, list[float]]:
    """Runs each side once a round, in an order that turns round, so that drift favours none."""
    results: dict[str, list[float]] = {name: [] for name in sides}
    for round_number in range(rounds):
        for name in list(sides)[:: -1 if round_number % 2 else 1]:
            results[name].append(sides[name]())
    return results


def median_ratio(ours: list[float], base: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, base, strict=True))
