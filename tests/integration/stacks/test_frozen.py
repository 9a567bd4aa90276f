"""Replays the processes of tests/frozen/cases, none of whose programs has to be installed."""

import re
from functools import partial

import msgspec
import pytest

from ebpfprof.recording.model import UnwindStatus
from tests import needs
from tests.frozen import replay as replays
from tests.frozen.case import CASES, SUFFIX, Call, load
from tests.frozen.replay import FrozenProcess, Stale, compile_walk, replaying

PATHS = sorted(CASES.glob(f"*{SUFFIX}"))
each_case = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    needs.root()
    return compile_walk(tmp_path_factory.mktemp("frozen"))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("EBPFPROF_CACHE_DIR", str(tmp_path))


def calls_among(frames, wanted):
    """All interpreted frames, and the native ones that are wanted."""
    native = {call.function for call in wanted if call.line is None}
    calls = []
    for frame in frames:
        for symbol in reversed(frame.symbols):
            if not frame.is_native:
                calls.append(Call(symbol.function, symbol.file.rpartition("/")[2], symbol.line))
            elif symbol.function in native:
                calls.append(Call(symbol.function))
    return calls


@each_case
def test_the_stacks_are_those_that_the_program_and_elfutils_saw(path, program):
    case = load(path)
    with replaying(FrozenProcess(case), program) as replay:
        instances = replay.context.runtimes.of(replay.image)
        found = [(each.build.title, each.problems) for each in instances]
        assert found == ([(case.runtime, {})] if case.runtime else [])
        biases = {
            each.binary.name: each.bias for each in replay.image.space.mappings if each.binary
        }
        for thread in case.threads:
            frames, status = replay.walk(thread)
            assert status == UnwindStatus.COMPLETE
            assert calls_among(frames, thread.calls) == thread.calls
            # A frame's address is in its call, unless the code was interrupted.
            pcs = [biases[frame.module] + frame.address for frame in frames if frame.is_native]
            distances = [after - pc for pc, after in zip(pcs, thread.return_addresses, strict=True)]
            assert set(distances) <= {0, 1}


def test_a_stack_is_not_complete_while_its_walker_is_not_loaded(program, monkeypatch):
    case = load(CASES / f"ruby-3.1{SUFFIX}")
    monkeypatch.setattr(replays, "Bpf", partial(replays.Bpf, loaded_walkers=0))
    with replaying(FrozenProcess(case), program) as replay:
        frames, status = replay.walk(case.threads[0])
    assert status == UnwindStatus.MAPPING_CHANGED and all(frame.is_native for frame in frames)


def test_the_driver_chooses_the_offsets(program):
    """Under another version's number, the same memory must not give the same frames."""
    case = load(CASES / f"ruby-3.1{SUFFIX}")
    for file in case.files.values():
        encoded = msgspec.msgpack.encode(file.replies)
        file.replies = msgspec.msgpack.decode(re.sub(rb"3\.1(\.\d\0)", rb"3.4\1", encoded))
    with replaying(FrozenProcess(case), program) as replay:
        frames, status = replay.walk(case.threads[0])
    assert status == UnwindStatus.RUNTIME_ERROR and all(frame.is_native for frame in frames)


def test_a_case_that_lacks_a_page_says_what_to_do(program):
    case = load(CASES / f"c-gcc{SUFFIX}")
    case.pages.clear()
    with replaying(FrozenProcess(case), program) as replay, pytest.raises(Stale, match="Freeze"):
        replay.walk(case.threads[0])


@each_case
def test_a_case_is_small_and_has_no_path_of_the_machine_that_froze_it(path):
    assert path.stat().st_size < 100_000
    contents = msgspec.msgpack.encode(load(path))
    assert re.findall(rb"/(?:home|root|opt|srv|tmp|work)/[\w./-]*|\bPATH=", contents) == []
