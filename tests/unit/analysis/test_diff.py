import json

import numpy as np
import pytest

from ebpfprof.analysis.diff import Side, compare
from ebpfprof.analysis.matching import stable_label
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import Events, UnwindStatus
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Frame, Sample, ebpfprof

SERVICE = {
    "main;serve;parse": 25,
    "main;serve;render;copy": 20,
    "main;serve;store;copy": 20,
    "main;serve;send;tcp_sendmsg_[k]": 15,
    **{f"main;serve;small{n}": 0.2 for n in range(100)},
}


def record(path, costs, seed, samples=20_000, truncated=0.0):
    """Ten seconds of random samples, `samples` of them if the costs add up to 100."""
    rng = np.random.default_rng(seed)
    stacks = [Sample(stack) for stack in costs]
    stacks += [Sample(s.split(";")[-1], ending=UnwindStatus.TOO_DEEP, tid=7) for s in costs]
    rates = np.array(list(costs.values())) * samples / 100
    counts = rng.poisson(np.concatenate([rates * (1 - truncated), rates * truncated]))
    writer = Writer(path)
    for item in synthetic.records(stacks, duration=10):
        if isinstance(item, Events):
            times, weights = (
                rng.integers(0, 10 * SECOND, counts.sum()),
                np.full(counts.sum(), 10**6),
            )
            columns = item.threads.repeat(counts), item.stacks.repeat(counts)
            item = Events("cpu", times, *columns, weights)
        writer.write(item)
    writer.close()
    return path


def scaled(costs, factor, only=""):
    return {stack: cost * (factor if only in stack else 1) for stack, cost in costs.items()}


def changes(folder, a, b, ops=(None, None), seed=0, samples=20_000, **options):
    paths = (
        record(folder / f"a{seed}", a, seed, samples),
        record(folder / f"b{seed}", b, seed + 99, samples, **options),
    )
    with Recording.open(paths[0]) as first, Recording.open(paths[1]) as second:
        return compare(Side(first, ops=ops[0]), Side(second, ops=ops[1])).findings


def test_runs_of_one_program_on_a_drifting_machine_give_no_finding(tmp_path):
    rng = np.random.default_rng(0)
    found = []
    for seed in range(20):
        speed = rng.uniform(0.85, 1.15)
        other = {stack: cost * speed * rng.normal(1, 0.02) for stack, cost in SERVICE.items()}
        found += changes(tmp_path, SERVICE, other, (1, 1), seed)
    assert found == []


@pytest.mark.parametrize("speed", [0.83, 1, 1.15])
@pytest.mark.parametrize("ops", [(None, None), (1000, 1000)])
@pytest.mark.parametrize(
    ("function", "with_callees"), [("parse", False), ("render", True), ("copy", False)]
)
def test_a_function_20_percent_dearer_is_the_only_finding(
    tmp_path, function, with_callees, ops, speed
):
    [change] = changes(tmp_path, SERVICE, scaled(scaled(SERVICE, 1.2, function), speed), ops)
    assert (change.function, change.with_callees) == (function, with_callees)

    def odds(name):
        stacks = synthetic.folded(tmp_path / name)
        own = sum(weight for stack, weight in stacks.items() if function in stack)
        return own / (sum(stacks.values()) - own)

    assert change.against_rest == pytest.approx(odds("b0") / odds("a0") - 1)
    assert change.growth > 0.03


def test_operations_tell_a_saving_from_growth_elsewhere(tmp_path):
    pair = {"main;big": 70, "main;small": 30}
    [change] = changes(tmp_path, pair, scaled(pair, 0.5, "small"), (1, 1))
    assert change.function == "small"
    assert change.growth == pytest.approx(-0.15, abs=0.02)


def test_a_saving_in_a_busy_program_makes_nothing_else_a_finding(tmp_path):
    cheaper = scaled(SERVICE, 0.1, "copy")
    found = changes(tmp_path, SERVICE, scaled(cheaper, 100 / sum(cheaper.values())))
    assert [(change.function, change.growth < 0) for change in found] == [("copy", True)]


def test_everything_twice_as_dear_is_not_drift(tmp_path):
    found = changes(tmp_path, SERVICE, SERVICE, (2000, 1000))
    assert [change.function for change in found] == ["copy", "parse", "tcp_sendmsg_[k]"]
    assert found[0].growth == pytest.approx(0.4, abs=0.04)


def test_new_and_vanished_functions(tmp_path):
    found = changes(tmp_path, {"main;old": 100}, {"main;new": 100})
    assert [(c.function, c.a > 0, c.b > 0) for c in found] == [
        ("new", False, True),
        ("old", True, False),
    ]


def moved(costs, old, new):
    return {stack.replace(old, new): cost for stack, cost in costs.items()}


HANDLERS = {f"main;serve;handler{n};step{n % 7}": 0.7 for n in range(100)} | {"main;accept": 30}
RECURSIVE = {"main;walk;visit": 10, "main;walk;walk;visit": 30, "main;walk;walk;walk;visit": 60}
MOVES = {
    "a decorator": (SERVICE, "render", "wrapper;render"),
    "two decorators": (SERVICE, "render", "outer;inner;render"),
    "above everything": (SERVICE, "main", "launcher;main"),
    "on one of a function's calls": (SERVICE, "store;copy", "store;wrapper;copy"),
    "to another caller": (SERVICE, "serve;parse", "serve;store;parse"),
    "a renamed caller": (SERVICE, "render", "draw"),
    "on many small functions": (HANDLERS, "serve;", "serve;wrapper;"),
    "within recursion": (RECURSIVE, "walk;walk", "walk;wrapper;walk"),
}


@pytest.mark.parametrize("samples", [500, 20_000])
@pytest.mark.parametrize(("costs", "old", "new"), MOVES.values(), ids=MOVES)
def test_code_that_only_moved_has_not_changed(tmp_path, costs, old, new, samples):
    sides = costs, moved(costs, old, new)
    for seed, (a, b) in enumerate([sides, sides[::-1]]):
        assert changes(tmp_path, a, b, (1, 1), seed, samples) == []


@pytest.mark.parametrize(
    ("dearer", "function", "growth", "without"),
    [
        ({"main;serve;parse": 35}, "parse", 0.1, []),
        ({"main;serve;wrapper;render;copy": 30}, "render", 0.1, []),
        ({"main;serve;wrapper": 10}, "wrapper", 0.1, []),
        ({f"main;serve;wrapper;small{n}": 0.1 for n in range(100)}, "wrapper", 0.1, ["render"]),
    ],
)
def test_a_regression_beside_or_in_moved_code_is_the_only_finding(
    tmp_path, dearer, function, growth, without
):
    after = moved(SERVICE, "render", "wrapper;render") | dearer
    [change] = changes(tmp_path, SERVICE, after, (1, 1))
    assert (change.function, change.without) == (function, without)
    assert change.growth == pytest.approx(growth, abs=0.015)


@pytest.mark.parametrize("again", [{"main;serve;copy": 5}, SERVICE])
def test_a_new_caller_of_common_code_is_a_regression(tmp_path, again):
    [change] = changes(tmp_path, SERVICE, SERVICE | moved(again, "main", "main;audit"), (1, 1))
    assert (change.function, change.a) == ("audit", 0)


def test_more_truncated_stacks_are_no_change(tmp_path):
    assert changes(tmp_path, SERVICE, SERVICE, truncated=0.3) == []


def test_interrupts_are_not_the_programs_work(tmp_path):
    disturbed = SERVICE | {"main;serve;parse;asm_common_interrupt_[k];handle_softirqs_[k]": 10}
    assert changes(tmp_path, SERVICE, disturbed) == []


@pytest.mark.parametrize(("command", "found"), [("run", 0), ("attach", 2)])
def test_a_job_that_had_to_wait_for_the_cpu_is_no_cheaper(tmp_path, command, found):
    job = [Sample(stack, time=tick / 1000) for tick in range(1000) for stack in ("a", "b")]
    quick = synthetic.write(tmp_path / "quick", job, duration=1, command=command)
    starved = synthetic.write(tmp_path / "starved", job, duration=2, command=command)
    assert len(json.loads(ebpfprof("diff", quick, starved, "--json")[1])["findings"]) == found


def test_live_bytes_are_compared_as_levels(tmp_path):
    def heap(name, leaked):
        blocks = ["cache"] * 500 + ["table"] * 500 + ["leak"] * leaked
        samples = [Sample(site, 64, profile="inuse_space") for site in blocks]
        return synthetic.write(tmp_path / name, samples, duration=1 + leaked)

    out = ebpfprof("diff", heap("a", 10), heap("b", 300), "--profile", "inuse_space", "--json")[1]
    [change] = json.loads(out)["findings"]
    assert (change["function"], change["a"], change["b"]) == ("leak", 640, 19_200)


def test_two_ranges_of_one_recording(tmp_path):
    samples = [
        Sample(stack, time=tick / 100)
        for tick in range(400)
        for stack in ["main;a", "main;b", "main;c", *["main;spike"] * (tick >= 300)]
    ]
    with Recording.open(synthetic.write(tmp_path / "r", samples)) as recording:
        before, after = Selection(end_ns=3 * SECOND), Selection(start_ns=3 * SECOND)
        [change] = compare(Side(recording, before), Side(recording, after)).findings
    assert (change.function, change.caller, change.a, change.b) == ("spike", "main", 0, SECOND)


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (Label("parse.isra.0.cold", "app-v1"), Label("parse", "app-v2"), True),
        (Label("f [clone .part.1]"), Label("f.llvm.8412"), True),
        (Label("app::run::h0123456789abcdef"), Label("app::run::hfedcba9876543210"), True),
        (Label("Shop.sell_271"), Label("Shop.sell_305"), True),
        (Label("sha_256"), Label("sha_512"), False),
        (Label("read", kind="kernel"), Label("read"), False),
        (Label("f", "", "managed", "/v1/a.py"), Label("f", "", "managed", "/v2/a.py"), True),
        (Label("f", "", "managed", "a.py"), Label("f", "", "managed", "b.py"), False),
        (Label("app+0x10", "app", named=False), Label("app+0x20", "app", named=False), True),
        (Label("lib+0x10", "lib", named=False), Label("lib+0x20", "lib", named=False), False),
    ],
)
def test_functions_are_matched_across_rebuilds(a, b, same):
    assert (stable_label(a, {"lib"}) == stable_label(b, {"lib"})) == same


@pytest.mark.parametrize(
    ("before", "after", "caveat"),
    [
        ("stripped", "stripped", "app-2 is stripped, so 75% of the total counts as one function"),
        ("debug", "stripped", "app-2 is stripped on one side, so 75%"),
        ("symbols", "debug", None),
    ],
)
def test_a_renamed_or_stripped_rebuild_is_no_regression(tmp_path, before, after, caveat):
    def build(name, kind):
        def frame(function, number):
            if kind == "stripped":
                return Frame(f"{name}+{len(name + kind) * number:#x}", name, named=False)
            return Frame(function, name, inlined=[Symbol("inlined")] * (kind == "debug"))

        stacks = [[frame("main", 1), frame(f"step{n}", n)] for n in (2, 3, 4)]
        stacks.append([frame("main", 1), Frame("memcpy", "libc.so.6")])
        samples = [Sample(stack, time=tick / 500) for tick in range(500) for stack in stacks]
        source = {"stripped": NameSource.DYNSYM, "symbols": NameSource.SYMTAB}
        sources = {name: source.get(kind, NameSource.DEBUG_INFO)}
        return synthetic.write(tmp_path / name, samples, sources=sources)

    paths = build("app-1", before), build("app-2", after)
    status, out, _ = ebpfprof("diff", *paths, "--fail-above", 5, "--json")
    assert (status, json.loads(out)["findings"]) == (0, [])
    assert [told.startswith(caveat) for told in json.loads(out)["caveats"]] == [True] * bool(caveat)


def test_bytes_per_operation_do_not_drift_with_the_machine(tmp_path):
    def heap(name, size):
        samples = [Sample("main;reply", size, profile="alloc_space")] * 5000
        return synthetic.write(tmp_path / name, samples)

    flags = [heap("a", 100), heap("b", 120), "--profile", "alloc_space", "--fail-above", 10]
    assert ebpfprof("diff", *flags, "--ops", 5000, 5000)[0] == 3
    assert ebpfprof("diff", *flags)[0] == 0


def test_a_gate_says_when_it_could_not_have_failed(tmp_path):
    few, many = record(tmp_path / "few", SERVICE, 1, 500), record(tmp_path / "many", SERVICE, 2)
    status, _, err = ebpfprof("diff", few, few, "--fail-above", 2)
    assert (status, err.startswith("Passed, but growth under about")) == (0, True)
    assert ebpfprof("diff", many, many, "--fail-above", 2)[::2] == (0, "")
    killed = synthetic.write(tmp_path / "killed", [("main", SECOND)], finished=False)
    assert "is in B: it is unfinished" in ebpfprof("diff", few, killed)[1]


def test_command_gates_a_release(tmp_path):
    a = record(tmp_path / "a", SERVICE, 1)
    b = record(tmp_path / "b", scaled(SERVICE, 1.4, "parse"), 2)
    status, out, err = ebpfprof("diff", a, b, "--ops", 10, 10, "--fail-above", 5)
    assert status == 3
    assert "parse <- serve" in out
    assert err.startswith("parse has grown by")
    status, out, _ = ebpfprof("diff", a, b, "--json", "--fail-above", "15%")
    assert (status, json.loads(out)["findings"][0]["function"]) == (0, "parse")
    assert ebpfprof("diff", b, a, "--fail-above", 0)[0] == 0
    assert ebpfprof("diff", a, a)[1].startswith("No change beyond the noise.")


def test_command_refuses_what_it_cannot_compare(tmp_path):
    a, idle = record(tmp_path / "a", SERVICE, 1), synthetic.write(tmp_path / "idle", [])
    for arguments, cause in [
        ([idle], "has no cpu samples"),
        ([a, "--ops", 0, 1], "not a count above 0"),
        ([a, "--fail-above", "nan"], "not a percentage"),
        ([a, "--range-b", 50, 60], "after the end"),
    ]:
        status, _, err = ebpfprof("diff", a, *arguments)
        assert status in (1, 2)
        assert cause in err
