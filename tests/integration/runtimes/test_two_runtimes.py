"""One process in which CPython and Ruby call each other."""

import pytest

from tests import needs, profiling
from tests.integration.runtimes import scenes

HEADERS = ["python3.11", "ruby-3.1.0", "x86_64-linux-gnu/ruby-3.1.0"]
CALLS = [
    *("rb_outer", "rb_middle", "call_python", "py_outer", "py_middle", "call_ruby"),
    *("rb_inner", "call_python", "py_inner"),
]
SPINS = [
    (*CALLS[:1], "rb_spin"),
    (*CALLS[:4], "py_spin"),
    (*CALLS[:7], "rb_spin"),
    (*CALLS, "py_spin"),
]


@pytest.fixture(scope="module", params=["run", "attach"])
def profile(request, build, tmp_path_factory):
    includes = [f"-I{needs.file(f'/usr/include/{folder}')}" for folder in HEADERS]
    libraries = ["-Wl,--no-as-needed", "-lpython3.11", "-lruby-3.1"]
    program = build("python_and_ruby.c", "-fno-optimize-sibling-calls", *includes, *libraries)
    path = tmp_path_factory.mktemp("both") / "profile"
    if request.param == "run":
        return profiling.run(path, [program], scenes.FLAGS)
    return scenes.once_attached(path, [program, "wait"], scenes.FLAGS)


def test_the_frames_of_both_are_in_the_order_of_their_calls(profile):
    spinning = profile.under("rb_spin") + profile.under("py_spin")
    shares = dict.fromkeys(SPINS, 0.0)
    for stack, weight in spinning.items():
        calls = tuple(frame for frame in stack if frame in {*CALLS, "rb_spin", "py_spin"})
        assert calls in shares, stack
        shares[calls] += weight / spinning.total()
    assert all(0.2 < share < 0.3 for share in shares.values()), shares
    assert spinning.total() > 10**9
    assert profile.complete > 0.98


def test_both_are_reported_as_observed(profile):
    found = {entry["runtime"]: entry["observed"] for entry in profile.report["runtimes"]}
    assert found == {"cpython": True, "ruby": True}


def test_each_frame_is_named_by_its_own_runtime(profile):
    frames = {frame for stack in profile.folded("--lines") for frame in stack}
    assert {"py_middle (<string>:6)", "rb_middle (eval:4)"} <= frames
