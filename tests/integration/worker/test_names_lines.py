"""Files, lines and inlined calls, against llvm-symbolizer and addr2line."""

import os
import random
import shutil

import pytest

from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.worker.symbolize import cache
from ebpfprof.worker.symbolize.demangle import function_name
from tests import descriptors
from tests.conftest import PROGRAMS
from tests.integration.worker.test_names_symbols import LIBC, libc_debug_file
from tests.unit.worker.naming import llvm_places, names, nm, run, split


def comparable(chain):
    """The outermost name comes from the symbol table, and is tested with it."""
    return [
        (function_name(name) if depth else "", os.path.basename(file or ""), line or 0)
        for depth, (name, file, line) in enumerate(chain)
    ]


def ours(addresses, *paths):
    found = names(addresses, *paths)
    assert found.source == NameSource.DEBUG_INFO
    return [comparable((s.function, s.file, s.line) for s in chain) for chain in found.symbols]


def theirs(addresses, path):
    return [comparable(chain) for chain in llvm_places(path, addresses)]


def code_of(program, *wanted):
    table = nm(program)
    return [address for name in table if any(w in name for w in wanted) for address in table[name]]


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ["-g"]),
        ("gcc", ["-gdwarf-4", "-no-pie"]),
        ("gcc", ["-g", "-gdwarf64"]),
        ("gcc", ["-g", "-gz=zlib"]),
        ("gcc", ["-g", "-gz=zlib-gnu"]),
        ("gcc", ["-g", "-flto"]),
        ("clang", ["-g"]),
    ],
)
def test_lines_and_inlined_calls(build, compiler, flags):
    program = build("names_sample.c", *flags, compiler=compiler)
    addresses = code_of(program, "hidden_loop", "__sample_work", "exported_before")
    found = ours(addresses, program)
    assert found == theirs(addresses, program)
    assert ["", "middle", "innermost"] in ([name for name, _, _ in chain] for chain in found)


def test_the_whole_answer_equals_that_of_addr2line(build):
    program = build("names_sample.c", "-g")
    code = nm(program)["hidden_loop"]
    address, chain = max(
        zip(code, names(code, program).symbols, strict=True), key=lambda p: len(p[1])
    )
    lines = run("addr2line", "-fie", program, hex(address)).splitlines()
    places = [place.split()[0].split(":") for place in lines[1::2]]
    truth = [Symbol(f, file, int(n)) for f, (file, n) in zip(lines[::2], places, strict=True)]
    assert chain == truth[::-1]
    assert chain[-1].file == str(PROGRAMS / "names_sample.h")


def test_glibc_in_several_batches():
    debug = libc_debug_file()
    table = {name: code for name, code in nm(debug).items() if ".part." not in name}
    chance = random.Random(1)
    for _ in range(3):
        addresses = [chance.choice(code) for code in chance.sample(list(table.values()), 200)]
        assert ours(addresses, LIBC, debug) == theirs(addresses, debug)
    (malloc,) = names([table["malloc"][0]], LIBC, debug).symbols[0]
    assert malloc.file == "malloc/malloc.c"


@pytest.mark.parametrize("compression", ["none", "zlib", "zstd"])
@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_separate_debug_file(build, tmp_path, build_id, compression):
    program = build("names_sample.c", "-g", f"-Wl,--build-id={build_id}")
    stripped, debug = split(program, tmp_path, f"--compress-debug-sections={compression}")
    other = build("names_sample.c", "-g", "-O1", f"-Wl,--build-id={build_id}")
    addresses = code_of(program, "hidden_loop", "main")
    assert names(addresses, stripped, other, __file__, debug) == names(addresses, program)
    assert names(addresses, stripped, other) == names(addresses, stripped)


@pytest.mark.parametrize("version", [4, 5])
def test_debug_info_that_dwz_has_shared_out(build, tmp_path, version):
    program = build("names_containers.cc", f"-gdwarf-{version}")
    addresses = code_of(program, "_Z")
    truth = names(addresses, program).symbols
    assert max(map(len, truth)) > 5
    copies = [shutil.copy(program, tmp_path / name) for name in ("one", "two", "three")]
    run("dwz", "-m", tmp_path / "shared", "--relative", *copies[:2])
    run("dwz", copies[2])
    assert names(addresses, copies[0]).symbols == truth
    assert names(addresses, copies[2]).symbols == truth
    (tmp_path / "shared").unlink()
    outer = [(chain[0].function, chain[0].line) for chain in names(addresses, copies[1]).symbols]
    assert outer == [(chain[0].function, chain[0].line) for chain in truth]


def test_the_cache_is_bounded_and_holds_no_file_open(build, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_entries", {})
    monkeypatch.setattr(cache, "_MAX_ENTRIES", 2)
    program = build("names_sample.c", "-g")
    code = nm(program)["hidden_loop"]
    truth = names(code, program)
    with descriptors.unchanged():
        for copy in "abc":
            assert names(code, shutil.copy(program, tmp_path / copy)) == truth
    assert len(cache._entries) == 2
