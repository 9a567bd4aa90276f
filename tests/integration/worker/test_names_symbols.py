"""Names from symbol tables, against nm, objdump and readelf."""

import re

import pytest

from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symbol_table import SymbolKind
from tests import needs
from tests.unit.worker.naming import build_id, functions, names, nm, opened, run, split

LIBC = "/usr/lib/x86_64-linux-gnu/libc.so.6"


def without_section_headers(path, folder):
    image = bytearray(path.read_bytes())
    image[0x28:0x30], image[0x3C:0x40] = bytes(8), bytes(4)
    (folder / "headless").write_bytes(image)
    return folder / "headless"


def libc_debug_file():
    identity = build_id(needs.file(LIBC))
    return needs.file(f"/usr/lib/debug/.build-id/{identity[:2]}/{identity[2:]}.debug")


@pytest.mark.parametrize("flags", [(), ("-no-pie",), ("-static",), ("-fuse-ld=lld",)])
def test_every_byte_of_a_function_has_its_name(build, flags):
    program = build("names_sample.c", *flags)
    truth = nm(program)
    for symbol, name in [
        ("main", "main"),
        ("hidden_loop", "hidden_loop"),
        ("__sample_work", "work"),
        ("__sample_work.cold", "__sample_work"),
    ]:
        found = names(truth[symbol], program)
        assert found.source == NameSource.SYMTAB
        assert found.symbols == [[Symbol(name)]] * len(truth[symbol])


@pytest.mark.parametrize("headers", [True, False])
@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_a_stripped_static_function_is_one_row_and_not_its_neighbour(
    build, tmp_path, hash_style, headers
):
    program = build("names_sample.c", "-rdynamic", f"-Wl,--hash-style={hash_style}")
    stripped, _ = split(program, tmp_path)
    stripped = stripped if headers else without_section_headers(stripped, tmp_path)
    truth = nm(program)
    hidden = truth["hidden_loop"]
    found = names(hidden, stripped)
    assert found.source == NameSource.DYNSYM
    assert found.symbols == [[Symbol(f"module+{hidden.start:#x}", named=False)]] * len(hidden)
    exported = ["exported_before", "work", "main"]
    assert functions([truth[name][-1] for name in exported], stripped) == exported


def test_an_address_without_symbol_or_fde_stands_for_itself(build):
    addresses = [0, 1, 2**40, 2**64 - 1]
    found = functions(addresses, build("names_sample.c", "-g"))
    assert found == [f"module+{address:#x}" for address in addresses]
    assert functions([], build("names_sample.c", "-g")) == []


def test_a_symbol_without_size_counts_only_in_a_full_table(build, tmp_path):
    program = build("names_sample.c", "-rdynamic", "-Wl,--hash-style=gnu")
    inside = int(re.search(r"(\w+) T sizeless", run("nm", program))[1], 16) + 2
    assert functions([inside], program) == ["sizeless"]
    assert functions([inside], split(program, tmp_path)[0]) == [f"module+{inside:#x}"]


def test_mini_debug_info(build, tmp_path):
    program = build("names_sample.c", "-rdynamic", "-Wl,--hash-style=gnu")
    stripped, debug = split(program, tmp_path)
    run("objcopy", "--strip-all", "--keep-symbol=hidden_loop", debug)
    run("xz", debug)
    run("objcopy", "--add-section", f".gnu_debugdata={debug}.xz", stripped)
    found = names([nm(program)[name][1] for name in ("hidden_loop", "main")], stripped)
    assert found.symbols == [[Symbol("hidden_loop")], [Symbol("main")]]
    assert found.source == NameSource.SYMTAB


@pytest.mark.parametrize("flags", [(), ("-Wl,-z,ibtplt",), ("-fuse-ld=lld",)])
def test_plt_stubs_are_named_as_by_objdump(build, tmp_path, flags):
    program = build("names_sample.c", *flags)
    stubs = re.findall(r"^(\w+) <(\w+@plt)>:", run("objdump", "-d", program), re.MULTILINE)
    truth = {int(address, 16) + skip: name for address, name in stubs for skip in (0, 6)}
    assert "printf@plt" in truth.values()
    assert functions(list(truth), split(program, tmp_path)[0]) == list(truth.values())
    printf = [address for address, name in truth.items() if name == "printf@plt"]
    assert functions(printf, without_section_headers(program, tmp_path)) == ["printf@plt"] * 2


def test_stubs_of_indirect_functions_in_a_static_program(build):
    program = build("names_sample.c", "-static")
    main = run("objdump", "--disassemble=main", program)
    assert functions([int(re.search(r"call +(\w+)", main)[1], 16)], program) == ["strlen@plt"]


def test_glibc_has_the_names_that_users_know_with_and_without_debug_info():
    exported = {name.partition("@")[0]: code for name, code in nm(LIBC, "-D").items()}
    known = ["malloc", "free", "calloc", "write", "puts", "pthread_mutex_lock", "fopen", "mmap"]
    assert functions([exported[name][0] for name in known], LIBC) == known
    starts = [code[0] for code in exported.values()]
    assert functions(starts, LIBC, libc_debug_file()) == functions(starts, LIBC)


def test_finding_a_definition_by_name():
    debug = libc_debug_file()
    table = run("nm", "-S", debug)

    def truth(name):
        address, size = re.search(rf"^(\w+) (\w+) . {name}$", table, re.MULTILINE).groups()
        return int(address, 16), int(size, 16)

    with opened(LIBC, debug) as (binary, debug_file):
        stripped, full = (
            SymbolSources.of(ElfFile(binary)),
            SymbolSources.of(ElfFile(binary), [debug_file]),
        )
        for sources in (stripped, full):
            assert sources.find("malloc") == (*truth("malloc"), SymbolKind.FUNCTION)
            assert sources.find("memcpy") == (*truth("memcpy@@.*"), SymbolKind.INDIRECT_FUNCTION)
            assert sources.find("alloc") is None
            assert sources.find("__tls_get_addr") is None
        assert stripped.find("main_arena") is None
        assert full.find("main_arena") == (*truth("main_arena"), SymbolKind.OBJECT)
