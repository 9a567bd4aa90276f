"""One profile of each CPython, and all that it must show."""

import json

import pytest

from tests import profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import PYTHONS, stripped_python
from tests.integration.runtimes.scenes import always

SCRIPT = PROGRAMS / "scenes.py"


@pytest.fixture(scope="module", params=PYTHONS, ids="3.{}".format)
def profile(request, build, tmp_path_factory):
    folder, library = tmp_path_factory.mktemp("python"), build("callback.c", "-shared", "-fPIC")
    command = [stripped_python(request.param, folder), "-S", SCRIPT, library, scenes.SPLIT_SECONDS]
    taken = scenes.take(folder / "profile", command)
    taken.minor = request.param
    return taken


def test_two_callers_get_their_shares(profile):
    scenes.check_split(profile)


def test_frames_have_their_files_and_lines(profile):
    scenes.check_lines(profile, SCRIPT)


def test_code_at_a_reused_address_has_its_own_name(profile):
    assert json.loads(profile.stdout)["reused"] > 0.5
    scenes.check_churn(profile)


def test_each_thread_has_its_own_frames(profile):
    run = "run" if profile.minor == 10 else "Thread.run"
    for body in ("in_first_thread", "in_second_thread"):
        always(profile, run, body)
        assert not profile.under("main", body)


def test_generators_and_coroutines_are_under_what_resumed_them(profile):
    always(profile, "main", "consume", "outer_generator", "inner_generator")
    tasks = [profile.under("main", t, "inner_coroutine") for t in ("first_task", "second_task")]
    assert all(tasks)
    assert sum(stacks.total() for stacks in tasks) == profile.under("inner_coroutine").total()


def test_a_native_frame_keeps_its_place_between_python_frames(profile):
    called_back = profile.under("called_back", "spin")
    assert called_back and called_back == profile.under(
        "main", "through_c", "call_back", "called_back", "spin"
    )


def test_kernel_frames_come_last(profile):
    scenes.check_kernel_frames(profile)


def test_recursion_is_counted(profile):
    scenes.check_recursion(profile)


def test_names_need_not_be_ascii(profile):
    owner = "" if profile.minor == 10 else "Größe."
    always(profile, "construct", f"{owner}__init__", f"{owner}計算")


def test_a_forked_child_has_frames(profile):
    always(profile, "main", "fork", "in_child")
    assert profile.under("in_child").total() > 0.05e9


def test_the_interpreters_frames_fold_away_unless_asked_for(profile):
    loop = "_PyEval_EvalFrameDefault"
    assert not profile.under(loop, "spin")
    unfolded = profile.folded("--interpreter-frames")
    always(profile, loop, "called_back", stacks=profiling.under(unfolded, "called_back", "spin"))


def test_the_report_names_the_runtime(profile):
    assert profile.complete > 0.99
    assert len(profile.report["runtimes"]) == 2
    for entry in profile.report["runtimes"]:
        assert (entry["runtime"], entry["observed"], entry["reason"]) == ("cpython", True, None)
        assert entry["version"].startswith(f"3.{profile.minor}.")
