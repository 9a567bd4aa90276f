"""What the unit and the integration tests of test_routes.py share."""

from types import SimpleNamespace

import pytest

from ebpfprof.recording import model
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.server.client import serving


@pytest.fixture
def live(tmp_path):
    """A recording of which one second is written. `rest()` writes three more."""
    samples = [Sample(f"second{n}", SECOND, n + 0.5) for n in range(4)]
    records, writer = synthetic.records(samples, finished=False), Writer(tmp_path / "live")
    for record in records:
        writer.write(record)
        if isinstance(record, model.Progress):
            break
    with serving(tmp_path / "live") as listener:
        yield SimpleNamespace(listener=listener, rest=lambda: list(map(writer.write, records)))
    writer.close()
