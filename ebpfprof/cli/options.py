"""Types and flags that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path

import click

PATH = click.Path(path_type=Path, readable=False)
"""Not checked by click: whoever opens it has a better message."""

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
force_flag = click.option("--force", is_flag=True, help="Replace the output file if it exists.")


def number(text: str, parse: Callable[[str], float] = float) -> float:
    """NaN, which lies in no range, if the text is not a number."""
    try:
        return parse(text)
    except ValueError:
        return math.nan
