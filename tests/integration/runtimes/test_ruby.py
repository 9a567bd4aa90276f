"""One profile of each Ruby, and all that it must show."""

import itertools
import re
import subprocess
from pathlib import Path

import pytest

from tests import profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import ruby
from tests.integration.runtimes.scenes import always

SCRIPT = PROGRAMS / "scenes.rb"
BUSY = """
def spent = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
def busy(finish) = (nil while spent < finish)
busy(spent + 0.4)
"""


def library_of(version):
    listing = subprocess.check_output(["ldd", ruby(version)], text=True)
    return Path(re.search(r"libruby\S+ => (\S+)", listing)[1])


def with_library(library, version, code):
    """A command for `scenes.once_attached`."""
    wait = "puts; $stdout.flush; $stdin.gets"
    return ["env", f"LD_PRELOAD={library}", ruby(version), "--disable-gems", f"-e{wait}; {code}"]


@pytest.fixture(scope="module", params=["3.1", "3.4", "3.4 stripped"])
def profile(request, tmp_path_factory):
    folder, (version, *stripped) = tmp_path_factory.mktemp("ruby"), request.param.split()
    path, library = folder / "profile", folder / "libruby.so"
    script = [SCRIPT, scenes.SPLIT_SECONDS]
    if stripped:
        subprocess.run(["strip", "-o", library, library_of(version)], check=True)
        command = [*with_library(library, version, "load ARGV.shift"), *script]
        taken = scenes.take(path, command, scenes.once_attached)
    else:
        taken = scenes.take(path, [ruby(version), "--disable-gems", *script])
    taken.version = version
    return taken


def test_two_callers_get_their_shares(profile):
    scenes.check_split(profile)


def test_frames_have_their_files_and_lines(profile):
    scenes.check_lines(profile, SCRIPT)
    calls = {
        (caller, callee.split()[0])
        for stack in profile.lines
        for caller, callee in itertools.pairwise(stack)
        if callee.startswith("at_line_")
    }
    assert calls == {(f"long_body (<long>:{n})", f"at_line_{n}") for n in range(37, 601, 37)}


def test_code_that_is_freed_never_lends_its_name(profile):
    scenes.check_churn(profile)


def test_threads_and_fibers_have_their_own_frames(profile):
    for body in ("in_first_thread", "in_second_thread", "in_fiber"):
        always(profile, "block in main", body)
        assert not profile.under("main", body)
    assert not profile.under("[truncated]", "in_fiber", "spin")


def test_a_native_frame_keeps_its_place_between_ruby_frames(profile):
    compared = profile.under("compared", "spin")
    assert compared
    for stack in compared:
        between = stack[stack.index("through_c") + 1 : stack.index("block in through_c")]
        assert any("sort" in frame for frame in between), stack


def test_kernel_frames_come_last(profile):
    scenes.check_kernel_frames(profile)


def test_blocks_recursion_and_names_beyond_ascii(profile):
    always(profile, "main", "in_block", "block in in_block")
    always(profile, "main", "計算")
    scenes.check_recursion(profile)


def test_a_forked_child_has_frames(profile):
    assert profile.under("main", "block in main", "in_child").total() > 0.05e9


def test_the_report_names_the_runtime(profile):
    assert profile.complete > 0.99
    assert len(profile.report["runtimes"]) == 2
    for entry in profile.report["runtimes"]:
        assert (entry["runtime"], entry["observed"], entry["reason"]) == ("ruby", True, None)
        assert entry["version"].startswith(profile.version)


def test_code_from_yjit_has_complete_stacks_of_ruby_frames(tmp_path):
    script = "def leaf = (i = 0; i += 1 while i < 9999); def root = 30_000.times { leaf }; root"
    command = [ruby("3.4"), "--disable-gems", "--yjit", "-e", script]
    profile = profiling.run(tmp_path / "profile", command, scenes.FLAGS)
    unfolded = profile.folded("--interpreter-frames")
    compiled = sum(weight for stack, weight in unfolded.items() if "[anon]" in stack[-1])
    assert compiled > 0.5 * unfolded.total()
    assert profile.complete > 0.98
    assert profile.share("main", "<main>", "root", "block in root", "leaf") > 0.5
    assert not any("[anon]" in stack[-1] for stack in profile.under("leaf"))


@pytest.mark.parametrize(("claim", "why"), [(b"9.9", "knows 3.1 and 3.4"), (b"3.4", "laid out")])
def test_another_build_gets_native_frames_and_one_line(tmp_path, claim, why):
    copy = scenes.patched(library_of("3.1"), tmp_path / "libruby.so", "ruby_version", 0, claim)
    command = with_library(copy, "3.1", BUSY)
    profile = scenes.once_attached(tmp_path / "profile", command, scenes.FLAGS)
    scenes.check_refused(profile, "ruby", why, {"busy", "<main>"})
    assert profile.share("rb_vm_exec") > 0.5
