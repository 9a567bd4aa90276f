"""What the unit and the integration tests of test_exports.py share."""

from xml.etree import ElementTree

import pytest

from tests import synthetic
from tests.synthetic import Frame, Sample

SVG = "{http://www.w3.org/2000/svg}"


def svg_boxes(data):
    """The tooltip, weight and rectangle of each frame."""
    return [
        (box.find(f"{SVG}title").text, int(box.get("data-weight")), box.find(f"{SVG}rect").attrib)
        for box in ElementTree.fromstring(data).iter(f"{SVG}g")
    ]


@pytest.fixture
def recording(tmp_path):
    samples = [
        Sample([Frame("early", file="a.c", line=4)], 1, 0.5, pid=1),
        Sample("late", 2, 2.5, pid=1, tid=2, thread="io"),
        Sample("other", 4, 2.5, process="db", pid=9),
    ]
    return synthetic.write(tmp_path / "r", samples)
