"""`/debug/pprof`, as Parca and Alloy read it."""

import subprocess

import pytest

from tests import synthetic
from tests.integration.server.test_routes import go_pprof
from tests.synthetic import Sample
from tests.unit.server.client import serving


@pytest.mark.parametrize(
    ("path", "profiles", "words"),
    [
        ("heap", [], "not being collected. Record with --heap"),
        ("block", [], "not being collected. Record with --off-cpu"),
        ("heap", ["inuse_space"], "probes are off, or have seen no live block"),
        ("allocs", ["alloc_space"], "probes are off, or have seen no call"),
    ],
)
def test_go_tool_pprof_shows_why_there_is_no_profile(tmp_path, path, profiles, words):
    recording = synthetic.write(tmp_path / "r", [Sample("main")], profiles=profiles)
    with serving(recording) as listener, pytest.raises(subprocess.CalledProcessError) as caught:
        go_pprof(f"{listener.url}debug/pprof/{path}", tmp_path)
    assert "404" in caught.value.stderr and words in caught.value.stderr
