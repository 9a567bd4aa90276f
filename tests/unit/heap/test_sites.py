import pytest

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.recording.reader import Recording
from tests import synthetic


def site_of(tmp_path, frames):
    sample = synthetic.Sample(";".join(frames), 64, profile="alloc_space")
    with Recording.open(synthetic.write(tmp_path / "r", [sample])) as recording:
        (site,) = Heap(recording).sites.values()
    return site


@pytest.mark.parametrize("wrappers", [1, 14, 15, 16, 63, 254])
def test_the_site_lies_above_many_wrappers(tmp_path, wrappers):
    site = site_of(tmp_path, ["main", "load", *["xmalloc"] * wrappers, "malloc"])
    assert (site.caller.function, len(site.wrappers)) == ("load", wrappers)


def test_a_stack_of_wrappers_alone_has_the_innermost_as_its_site(tmp_path):
    assert site_of(tmp_path, [*["xmalloc"] * 40, "zmalloc", "malloc"]).caller.function == "zmalloc"


@pytest.mark.parametrize("depth", [3, 14, 15, 1000])
def test_callers_reach_the_root(tmp_path, depth):
    site = site_of(tmp_path, ["main", "load", *["parse"] * depth, "token", "malloc"])
    assert [label.function for label in site.above] == [*["parse"] * depth, "load", "main"]
