"""Declared allocators: one of our own, and HAProxy's against its `show pools`."""

import pytest

from ebpfprof.analysis.results import Results
from ebpfprof.common.allocators.declaration import read_declaration
from ebpfprof.common.errors import UserError
from ebpfprof.recording.facts import PoolCounts, ProcessPools
from ebpfprof.recording.model import Process
from ebpfprof.recording.reader import Recording
from ebpfprof.server.metrics.memory import pool_families
from tests import synthetic
from tests.profiling import ebpfprof
from tests.unit.probes.declarations import DECLARATION


def test_nothing_is_live_in_a_program_that_exec_has_replaced(tmp_path):
    counts = {"allocs": 3, "frees": 0, "resets": 0, "bytes": 24, "live": 3, "live_bytes": 24}
    row = PoolCounts("arena", "a", 8, sized=True, untracked=0, **counts)
    extra = [Process(50, 7, "before", 0, end_ns=1), Process(51, 7, "after", 1)]
    extra += [ProcessPools(image, True, [row]).record(image) for image in (50, 51)]
    with Recording.open(synthetic.write(tmp_path / "r", [("main", 1)], extra=extra)) as recording:
        families = pool_families(Results(recording), 0)
        values = {sample.name: sample.value for family in families for sample in family.samples}
    assert (values["ebpfprof_pool_allocations_total"], values["ebpfprof_pool_live_objects"]) == (
        6,
        3,
    )


@pytest.mark.parametrize(
    ("old", "new", "cause", "remedy"),
    [
        ("size =", "sise =", "unknown key `sise` in [[alloc]] number 1", "Did you mean `size`?"),
        ("[[free]]", "[[frees]]", "unknown key `frees`", "Did you mean `free`?"),
        (
            'object = "arg0"',
            "",
            "`object` is missing from [[free]] number 1",
            "function and object",
        ),
        ('"arg1"', '"arg6"', "`pool` in [[alloc]] number 1 cannot be 'arg6'", "arg0 to arg5"),
        ('"arg1"', '"u64[u64[u64[arg1]]]"', "`pool` in [[alloc]] number 1 cannot be", "u32[arg0"),
        ("= true", '= "yes"', "`return_probe` in [[alloc]] number 2", "true or false"),
        ('"pool_put"', '"pool_get"', "`pool_get` is declared twice", "Remove one"),
        ('"arg1"', "arg1", "line 5", "Each line"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, old, new, cause, remedy):
    (path := tmp_path / "bad.toml").write_text(DECLARATION.read_text().replace(old, new, 1))
    with pytest.raises(UserError) as raised:
        read_declaration(path)
    assert raised.value.cause.startswith(str(path)) and cause in raised.value.cause
    assert remedy in raised.value.remedy


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    text = "# Größe\n" + DECLARATION.read_text()
    (path := tmp_path / "arena.toml").write_text(text, encoding, newline="\r\n")
    assert read_declaration(path) == read_declaration(DECLARATION)


def test_the_command_line_refuses_a_missing_file(tmp_path):
    result = ebpfprof("run", "--pools", tmp_path / "none.toml", "--", "true", check=False)
    assert result.returncode == 125 and "none.toml: No such file" in result.stderr
