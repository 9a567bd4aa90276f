"""What the unit and the integration tests of test_views.py share."""

from ebpfprof.recording import heap_facts
from tests.unit.heap import made_up


def estimated(path, growth=0, low=0.5, high=4.0, chance=0.0, windows=40):
    margins = dict.fromkeys(("bytes", "blocks"), heap_facts.Margin(low, high, chance))
    return made_up.write_windowed(path, growth, 10, margins=margins, windows=windows)
