"""One profile of each Perl, and all that it must show."""

import contextlib
import json
import re
import subprocess
from collections import Counter

import pytest

from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.runtimes.perl.offsets import OFFSETS
from ebpfprof.runtimes.perl.worker import Kind
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import PERLS, perl
from tests.integration.runtimes.perl_builds import compile_for, extension_for
from tests.integration.runtimes.scenes import always

SCRIPT = PROGRAMS / "scenes.pl"
BUSY = "sub busy { my $turns; 1 while ++$turns % 1000 || (times)[0] < 0.6 }"
FRAME = re.compile(r"(.+?)(?:\[.+\]| \S+\.pm)?(\)?) \((.+):(\d+)\)")


def without_packages(stacks):
    """In the names that the checks shared with Python and Ruby use."""
    renamed = Counter()
    for stack, weight in stacks.items():
        frames = (re.sub(r"^main::|^Made(\d+)::(?=made_\1)", "", frame) for frame in stack)
        renamed[tuple(frame.replace("split_time", "split") for frame in frames)] += weight
    return renamed


@pytest.fixture(scope="module", params=PERLS)
def profile(request, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("perl"), perl(request.param)
    command = [program, SCRIPT, scenes.SPLIT_SECONDS, extension_for(program, folder)]
    taken = scenes.take(folder / "profile", command)
    taken.version, taken.full_lines = request.param, taken.lines
    taken.stacks, taken.lines = without_packages(taken.stacks), without_packages(taken.lines)
    return taken


def as_caller_says(stack):
    """The Perl frames above `spin`, leaf first. To `caller`, a block is part of its sub."""
    calls = []
    for frame in stack:
        if frame.startswith("main::spin "):
            return calls[::-1]
        if (found := FRAME.fullmatch(frame)) and re.search(r"::|^\(|^lexical", frame):
            name, place = found[1] + found[2], [found[3], int(found[4])]
            if name in ("(sort)", "(regex)", "(defer)"):
                calls[-1][1:] = place
            else:
                calls.append([name, *place])
    return None


def test_every_stack_is_the_one_that_caller_gives(profile):
    printed = re.sub(r"\(eval \d+\)", "(eval)", profile.stderr)
    told = [json.loads(text) for text in re.findall(r"^caller: (.*)", printed, re.M)]
    told = {calls[0][0]: calls for calls in told}
    assert len(told) >= 24
    # An eval from C has no frame while it is being compiled.
    assert told["main::in_text_begin"].pop(2)[0] == "(eval)"
    sampled = {}
    for calls in filter(None, map(as_caller_says, profile.full_lines)):
        if calls[0][0] in told:
            assert sampled.setdefault(calls[0][0], calls) == calls
    assert sampled == told


def test_two_callers_get_their_shares(profile):
    scenes.check_split(profile)


def test_frames_have_their_files_and_lines(profile):
    scenes.check_lines(profile, SCRIPT)


def test_code_that_is_freed_never_lends_its_name(profile):
    scenes.check_churn(profile)


def test_xs_frames_keep_their_places_between_perl_frames(profile):
    way = ("through_c", "xs_call", "outer_callback", "xs_try", "middle_callback", "xs_call")
    always(profile, *way, "inner_callback", "in_callback")
    always(profile, *way, "inner_callback", "xs_eval", "(eval)", "in_text")
    always(profile, "through_c", "xs_repeat", "in_repeat")


def test_time_between_the_calls_of_a_block_is_not_the_blocks(profile):
    own = [stack for stack in profile.stacks if stack[-1] == "xs_repeat"]
    assert own and all(stack[-2] == "through_c" for stack in own)


def test_code_without_a_name_is_told_apart(profile):
    lines = SCRIPT.read_text().splitlines()
    line = next(at for at, text in enumerate(lines, 1) if "{ in_closure(" in text)
    always(profile, "constructs", f"__ANON__[scenes.pl:{line}]", "in_closure")
    always(profile, "constructs", "(require Made.pm)", "in_file")
    always(profile, "constructs", "(sort)", "in_sort")
    always(profile, "constructs", "REPORT", "in_format")


def test_kernel_frames_come_last(profile):
    scenes.check_kernel_frames(profile)


def test_deep_recursion(profile):
    scenes.check_recursion(profile)


def test_the_report_names_the_runtime(profile):
    assert profile.complete > 0.99
    assert len(profile.report["runtimes"]) == 2
    for entry in profile.report["runtimes"]:
        assert (entry["runtime"], entry["observed"], entry["reason"]) == ("perl", True, None)
        assert entry["version"].startswith(profile.version)


def test_a_stack_that_is_too_deep_keeps_its_innermost_frames(tmp_path):
    script = "sub down { $_[0] ? down($_[0] - 1) : busy() } down(5000)"
    command = [perl("5.36"), "-e", BUSY + script]
    profile = profiling.run(tmp_path / "profile", command, scenes.FLAGS)
    assert profile.share("[truncated]", "main::down", "main::busy") > 0.8
    assert not profile.under("(main)", "main::busy")


def test_the_runs_of_an_eval_are_one_frame(tmp_path):
    script = "eval 'my $sum; $sum += $_ for 1 .. 10000' while (times)[0] < 0.5"
    profile = profiling.run(tmp_path / "profile", [perl("5.36"), "-e", script], scenes.FLAGS)
    stacks = profile.folded("--lines")
    assert profiling.under(stacks, "(eval) ((eval):1)").total() > 0.5 * stacks.total()


def test_a_block_of_the_heap_is_blamed_on_the_statement_that_made_it(tmp_path):
    script = "sub keep { push @kept, 'x' x 100_000 }\nsub fill { keep() for 1 .. 300 } fill()"
    flags = ["--heap", "exact", "--max-overhead", "off"]
    profile = profiling.run(tmp_path / "profile", [perl("5.36"), "-e", script], flags)
    largest = profile.report["heap"]["sites"][0]
    assert (largest["function"], largest["line"]) == ("main::keep", 1)


def test_an_embedded_interpreter_is_shown_on_the_thread_that_runs_it(tmp_path):
    library = needs.file(needs.LIBRARIES / "libperl.so.5.36")
    program = compile_for(perl("5.36"), "embeds_perl.c", tmp_path / "host", library, "-pthread")
    command = [program, "-e", BUSY + "sub Site::handle { busy() }"]
    profile = profiling.run(tmp_path / "profile", command, scenes.FLAGS)
    always(profile, "serve", "Site::handle")
    assert profile.share("spin_in_c") > 0.1
    assert profile.under("serve", "Site::handle").total() > 0.9 * profile.under("serve").total()


@pytest.mark.parametrize(
    ("symbol", "claim", "why"),
    [
        ("PL_version", bytes([37]), "knows the stable series 5.32 to 5.44"),
        ("PL_version", bytes([32]), "laid out"),
        ("PL_bincompat_options", b" USE_QUADMATH\0", "built with USE_QUADMATH"),
    ],
)
def test_another_build_gets_native_frames_and_one_line(tmp_path, symbol, claim, why):
    copy = scenes.patched(perl("5.36"), tmp_path / "perl", symbol, 0, claim)
    profile = profiling.run(tmp_path / "profile", [copy, "-e", BUSY + "busy()"], scenes.FLAGS)
    scenes.check_refused(profile, "perl", why, {"main::busy", "(main)"})
    assert profile.share("Perl_runops_standard") > 0.5


@pytest.fixture(scope="module")
def enums():
    needs.root()
    with contextlib.closing(Bpf()) as bpf:
        return {name: bpf.core.types.enum(name) for name in ("perl_layout", "perl_code")}


@pytest.mark.parametrize("version", PERLS)
def test_the_offsets_are_those_of_perls_headers(tmp_path, enums, version):
    program = compile_for(perl(version), "perl_offsets.c", tmp_path / "offsets")
    printed = map(str.split, subprocess.check_output(program, text=True).splitlines())
    ours = OFFSETS[version]._asdict() | enums["perl_layout"]
    assert ours == {name: int(value) for name, value in printed}


def test_the_worker_and_the_walker_number_the_kinds_of_code_alike(enums):
    walkers = enums["perl_code"]
    frames = {name: kind for name, kind in walkers.items() if kind < walkers["PERL_NO_FRAME"]}
    assert {f"PERL_{kind.name}": kind for kind in Kind} == frames
