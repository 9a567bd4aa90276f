"""Every format holds the total of the selected events, for every profile."""

import base64
import gzip
import json
import re
import struct
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.output.formats._pprof_pb2 import Profile
from ebpfprof.recording.model import PROFILES, Unmeasured, UnwindStatus
from tests import synthetic
from tests.integration.formats.test_exports import speedscope_stacks, svg_boxes
from tests.unit.recording import oracle

# The page adds in floating point, which is exact below 2**53.
WEIGHTS = st.integers(1, 10) | st.integers(1, 1 << 46)
STACKS = st.lists(st.sampled_from(oracle.FRAMES), max_size=6) | st.sampled_from(Unmeasured)
MILLISECONDS = st.integers(0, 4000) | st.sampled_from([0, 1000, 2000])


def page_total(data, profile):
    packed = gzip.decompress(base64.b64decode(re.search(rb'id="snapshot">([^<]*)', data)[1]))
    end = 8 + struct.unpack_from("<Q", packed)[0]
    kind, offset, count = json.loads(packed[8:end])["events"][profile]["weight"]["$column"]
    return np.frombuffer(packed, kind, count, end + offset).sum()


TOTALS = {
    "folded": lambda data, _: sum(int(line.split()[-1]) for line in data.splitlines()),
    "pprof": lambda data, _: sum(
        sample.value[0] for sample in Profile.FromString(gzip.decompress(data)).sample
    ),
    "speedscope": lambda data, _: speedscope_stacks(data).total(),
    "svg": lambda data, _: sum(weight for _, weight, _ in svg_boxes(data)[:1]),
    "html": page_total,
}


@st.composite
def events(draw, profile):
    """An event. In a profile of levels, a later one may take some of it back."""
    weight, time = draw(WEIGHTS), draw(MILLISECONDS)
    thread, ending = draw(st.sampled_from(oracle.THREADS)), draw(st.sampled_from(UnwindStatus))
    event = synthetic.Sample(draw(STACKS), weight, time / 1000, *thread, profile, ending)
    if not PROFILES[profile].level or draw(st.booleans()):
        return [event]
    taken, later = draw(st.integers(1, weight)), time + draw(MILLISECONDS)
    return [event, event._replace(weight=-taken, time=later / 1000)]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), profile=st.sampled_from(sorted(PROFILES)), seed=st.integers(0, 1000))
def test_every_format_has_the_total_of_the_selection(data, profile, seed):
    groups = data.draw(st.lists(events(profile), min_size=1, max_size=20))
    samples = [synthetic.Sample("main", profile="page_faults"), *(e for g in groups for e in g)]
    filters = (oracle.random_selection(seed) if seed % 3 else {}) | {"profile": profile}
    expected = sum(sample.weight for sample in oracle.selected(samples, **filters))
    with tempfile.TemporaryDirectory() as folder:
        path = synthetic.write(Path(folder) / "r", samples, duration=9)
        found = {
            name: total(synthetic.export(path, name, **filters), profile)
            for name, total in TOTALS.items()
        }
    assert found == dict.fromkeys(TOTALS, expected)
