"""Cases for logic that exists in both Python and JavaScript.

tests/unit/test_vectors.py and tests/integration/web/vectors.test.js read the same JSON files.
"""

import json
from pathlib import Path

from ebpfprof.recording.model import Armed
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.gc import staged
from tests.unit.heap import made_up

RANGE_RECORDINGS = {
    "gc": lambda path: staged.write(path, "Allocated"),
    "heap": lambda path: made_up.write(path, Armed("heap", 1, 0, 20 * SECOND, 20 * SECOND)),
}
"""What the cases of ranges.json ask about."""


def load(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def write_recording(path, rows):
    """A row holds a Sample's fields. With `count`, that many are spread over the next second."""
    samples = []
    for row in rows:
        count, first = row.get("count", 1), Sample(**{k: row[k] for k in row.keys() - {"count"}})
        samples += (first._replace(time=first.time + n / count) for n in range(count))
    return synthetic.write(path, sorted(samples, key=lambda sample: sample.time))
