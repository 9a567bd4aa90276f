"""The code of CPython's JIT, and its trampolines for perf, keep their places and fold away."""

from pathlib import Path

import pytest

from tests import profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import python

LOOP = "_PyEval_EvalFrameDefault"
JIT, TRAMPOLINE = "[JIT code]", "[perf trampoline]"
VARIABLES = {JIT: "PYTHON_JIT", TRAMPOLINE: "PYTHONPERFSUPPORT"}
LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("minor", "frame"),
    [
        (13, JIT),
        (14, JIT),
        (12, TRAMPOLINE),
        pytest.param(13, TRAMPOLINE, marks=LONG),
        (14, TRAMPOLINE),
    ],
)
def test_generated_code(tmp_path, build, minor, frame):
    script = [PROGRAMS / "generated.py", build("callback.c", "-shared", "-fPIC")]
    command = ["env", f"{VARIABLES[frame]}=1", python(minor), "-S", *script]
    profile = profiling.run(tmp_path / "profile", command, scenes.FLAGS)
    (runtime,) = profile.report["runtimes"]
    Path(f"/tmp/perf-{runtime['pid']}.map").unlink(missing_ok=True)

    assert profile.complete > 0.99
    scenes.always(profile, "<module>", "main", "key")
    assert profile.under("called_back") == profile.under("main", "call_back", "called_back")
    hot = profile.under("<module>", "arithmetic") + profile.under("<module>", "containers")
    shown = {name for stack in hot if "[truncated]" not in stack for name in stack}
    assert not [name for name in shown if name.startswith((frame, "[anon]", "py::"))]

    unfolded = profile.folded("--interpreter-frames")
    stacks = profiling.under(unfolded, "main", "arithmetic")
    path = (LOOP, "arithmetic", JIT) if frame == JIT else (TRAMPOLINE, "arithmetic")
    assert profiling.under(stacks, *path).total() > 0.5 * stacks.total()
