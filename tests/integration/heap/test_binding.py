"""Whatever serves malloc and new is probed and named, against the programs' own ledgers."""

import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

from ebpfprof.capture.collectors.heap import allocators
from ebpfprof.capture.collectors.heap.binding import AllocatorBinding
from ebpfprof.worker.jobs.allocators import HIDES_NEW
from ebpfprof.worker.jobs.sites import Exit, Function, Site, Sites
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.heap import programs
from tests.integration.heap.programs import assert_exact, built, profiled, table

SYSTEM = Path("/usr/lib/x86_64-linux-gnu")
SOURCE = PROGRAMS / "heap_allocator.cc"
MALLOC, NEW, WRAPPING = "-DWITH_MALLOC", "-DWITH_NEW", "-DWRAPPING"


def library(build, name, *flags):
    return build(SOURCE.name, "-shared", "-fPIC", "-fno-builtin", *flags, name=name)


def scudo():
    found = Path("/usr/lib").glob("llvm-*/lib/clang/*/lib/linux/*scudo_standalone-x86_64.so")
    return min(found, default=None) or needs.lacking("libclang-rt-dev")


def preloaded(libraries, *command):
    return ["env", f"LD_PRELOAD={':'.join(map(str, libraries))}", *command]


def assert_served(folder, command, allocator):
    """A call that was counted twice would also show as the free of an unknown block."""
    profile, ledger = profiled(folder, command)
    assert_exact(profile, ledger)
    assert profile.report["heap"]["allocator_details"] == allocator
    assert f"heap: {allocator}, exact" in " ".join(profile.stdout.split())
    assert profile.report["heap"]["allocator"] == ("glibc" if "glibc" in allocator else "custom")
    assert not [notice for notice in profile.report["notices"] if "probed" in notice]
    frees = table(profile, "frees")
    assert sum(row["free_calls"] - row["untracked_calls"] for row in frees) >= 4700
    # The ten exceptions may have been allocated inside new.
    assert sum(row["untracked_calls"] for row in frees) <= 10


@pytest.mark.parametrize(
    ("flags", "allocator"),
    [
        ((MALLOC,), "libown.so"),
        ((MALLOC, NEW), "libown.so"),
        ((NEW,), "glibc + libown.so for new"),
        ((MALLOC, NEW, WRAPPING), "libown.so over glibc"),
    ],
)
def test_a_preloaded_library(build, tmp_path, flags, allocator):
    command = preloaded([library(build, "libown.so", *flags)], built(build, "heap_new.cc"))
    assert_served(tmp_path, command, allocator)


@pytest.mark.parametrize(
    ("flags", "allocator"),
    [
        ((MALLOC, NEW), "heap_new's own"),
        ((NEW,), "glibc + heap_new's own for new"),
        ((NEW, "-static"), "glibc + heap_new's own for new"),
        ((MALLOC, NEW, "-static"), "heap_new's own"),
        (("-static",), "glibc"),
    ],
)
def test_the_programs_own(build, tmp_path, flags, allocator):
    assert_served(tmp_path, [built(build, "heap_new.cc", "glibc", SOURCE, *flags)], allocator)


@pytest.mark.parametrize("layout", [(), ("--addr-compat-layout",)], ids=["down", "up"])
def test_link_order_decides_wherever_the_libraries_lie(build, tmp_path, layout):
    both = [library(build, name, MALLOC, NEW) for name in ("libfirst.so", "libsecond.so")]
    program = built(build, "heap_new.cc", "glibc", *both)
    assert_served(tmp_path, ["setarch", "x86_64", *layout, program], "libfirst.so")


def test_a_proxy_that_jumps_into_another_library(build, tmp_path):
    names = ("malloc", "aligned_alloc", "calloc", "realloc", "free")
    behind = library(build, "libbehind.so", MALLOC, *(f"-D{n}=behind_{n}" for n in names))
    proxy = build("heap_proxy.c", "-shared", "-fPIC", behind, name="libproxy.so")
    assert_served(tmp_path, preloaded([proxy], built(build, "heap_new.cc")), "libproxy.so")


def test_a_wrapper_whose_ends_are_unknown_is_seen_through(build, tmp_path):
    own = library(build, "libown.so", MALLOC, WRAPPING, "-DOBSCURE")
    program = built(build, "heap_new.cc", "glibc", "-DWITHOUT_THROWING")
    profile, ledger = profiled(tmp_path, preloaded([own], program))
    allocs, _, frees, _ = map(sum, zip(*ledger.values(), strict=True))
    heap = profile.report["heap"]
    assert (heap["allocs"], heap["live"]) == (allocs, allocs - frees)
    assert sum(row["free_calls"] for row in table(profile, "frees")) == frees


def test_a_realloc_behind_such_a_wrapper_frees_once(build, tmp_path):
    own = library(build, "libown.so", MALLOC, WRAPPING, "-DOBSCURE")
    command = preloaded([own], built(build, "heap_ledger.c"), 300, "resize")
    profile, ledger = profiled(tmp_path, command)
    frees, heap = sum(counted[2] for counted in ledger.values()), profile.report["heap"]
    rows = table(profile, "frees")
    # The C library frees a little of its own when a thread ends.
    assert frees <= heap["allocs"] - heap["live"] <= frees + 20
    assert frees <= sum(row["free_calls"] for row in rows) <= frees + 20


def test_a_library_whose_symbols_have_another_version_serves_nothing(build, tmp_path):
    (script := tmp_path / "versions").write_text("OWN_1 { global: *; };")
    own = library(build, "libown.so", MALLOC, f"-Wl,--version-script={script}")
    assert_served(tmp_path, preloaded([own], built(build, "heap_new.cc")), "glibc")


@pytest.mark.parametrize("name", ["tbb", "scudo"])
def test_real_allocators(build, tmp_path, tmp_path_factory, name):
    """Scudo aborts where others throw."""
    path = needs.file(SYSTEM / "libtbbmalloc_proxy.so.2") if name == "tbb" else scudo()
    title = path.resolve().name
    program = built(build, "heap_new.cc", "glibc", "-DWITHOUT_THROWING")
    assert_served(tmp_path, preloaded([path], program), title)

    command = preloaded([path], built(build, "heap_ledger.c"), 300, "every", "resize", "map")
    profile, ledger = profiled(tmp_path_factory.mktemp(name), command)
    assert_exact(profile, ledger)
    assert profile.report["heap"]["allocator_details"] == title


def test_a_real_wrapper(build, tmp_path):
    """It finds the next malloc with dlsym, and puts a header before each block."""
    command = preloaded([needs.file(SYSTEM / "libmemusage.so")], built(build, "heap_ledger.c"))
    profile, ledger = profiled(tmp_path, [*command, 500, "pairs", "keep"])
    assert_exact(profile, ledger)
    assert profile.report["heap"]["allocator_details"] == "libmemusage.so over glibc"
    assert sum(row["free_calls"] for row in table(profile, "frees")) == 500


def test_a_command_is_counted_from_its_start(build, tmp_path):
    command = [built(build, "heap_ledger.c"), 20, "pairs"]
    proxy = needs.file(SYSTEM / "libtbbmalloc_proxy.so.2")
    flags = programs.EXACT[1:]
    profile = profiling.run(tmp_path / "r", preloaded([proxy], *command), flags, input="\n")
    found = programs.measured(profile)
    assert (found["by_malloc_call"], found["main"]) == ((20, 1280, 20, 1280), (100, 10000, 0, 0))
    assert profile.report["heap"]["allocator_details"] == proxy.resolve().name


def test_a_malloc_that_is_an_indirect_function(build, tmp_path):
    own = library(build, "libown.so", MALLOC, "-DINDIRECT")
    assert_served(tmp_path, preloaded([own], built(build, "heap_new.cc")), "libown.so")


def test_one_that_cannot_be_probed_is_named(build, tmp_path):
    own = library(build, "libown.so", MALLOC, "-DINDIRECT=2")
    profile, _ = profiled(tmp_path, preloaded([own], built(build, "heap_ledger.c"), 20, "pairs"))
    assert profile.report["heap"]["allocator_details"] == "libown.so (not probed)"
    assert any("malloc is served by libown.so, where" in n for n in profile.report["notices"])


@pytest.mark.parametrize(
    "flags",
    [(MALLOC, "-static-libstdc++"), ("-static-libstdc++", "-Wl,--exclude-libs,ALL")],
    ids=["own malloc", "beside glibc"],
)
def test_a_new_without_a_symbol_is_owned_up_to(build, tmp_path, flags):
    (script := tmp_path / "versions").write_text("{ local: _Z[nd]*; };")
    flags = SOURCE, NEW, *flags, f"-Wl,--version-script={script}", "-s"
    profile, _ = profiled(tmp_path, [built(build, "heap_new.cc", "glibc", *flags)])
    assert any("its new cannot be found" in notice for notice in profile.report["notices"])


def test_a_library_that_hides_its_new_is_noticed(build, tmp_path):
    (script := tmp_path / "versions").write_text("{ global: malloc; local: *; };")
    own = library(build, "libown.so", MALLOC, NEW, f"-Wl,--version-script={script}", "-s")
    assert HIDES_NEW in searched(own).symbols


def test_a_new_that_can_be_seen_gets_no_warning(build):
    with_symbols = built(build, "heap_new.cc", "glibc", SOURCE, MALLOC, NEW, "-static-libstdc++")
    exporting = built(build, "heap_new.cc", "glibc", SOURCE, MALLOC, NEW, "-s")
    standard = built(build, "heap_new.cc", "glibc", "-static-libstdc++", "-s")
    for path in with_symbols, exporting, standard, SYSTEM / "libc.so.6":
        assert HIDES_NEW not in searched(path).symbols


def made_up(name, *jumps_to):
    site = Site(16, 16, emulated=True)
    exits = [Exit(site), *(Exit(site, tail_call=True, symbol=other) for other in jumps_to)]
    return Function((name,), 16, 1, site, None, exported=True, exits=exits)


def bound(*all_sites):
    return AllocatorBinding(None, allocators.providers_of({Mock(): sites for sites in all_sites}))


GLIBC = Sites([made_up("malloc")], symbols={"malloc": 16, "gnu_get_libc_version": 32})


def test_a_known_allocator_beside_glibc_is_the_one_word():
    binding = bound(Sites([made_up("je_malloc")]), GLIBC)
    assert (binding.kind(None), binding.title(None)) == ("jemalloc", "glibc + jemalloc")


def test_the_malloc_that_old_loaders_export_serves_nothing():
    loader = Sites([made_up("malloc")], symbols={"malloc": 16, "_rtld_global": 32})
    binding = bound(Sites(), loader, GLIBC)
    assert (binding.kind(None), binding.title(None), binding.problems()) == ("glibc", "glibc", [])


@pytest.mark.parametrize(("last", "elusive"), [((), False), (("unknown",), True), (("0",), True)])
def test_a_web_of_tail_calls_is_not_walked_path_by_path(last, elusive):
    """There are 2**63 paths."""
    callees = [made_up(str(n), *map(str, range(n + 1, 63)), "end") for n in range(63)]
    callees.append(made_up("end", *last))
    sites = Sites([made_up("malloc", "0")], symbols={"malloc": 16}, callees=callees)
    probes = allocators.probes_for(allocators.providers_of({Mock(): sites}))
    (entry,) = (probe for probe in probes if probe.program == "enter_allocator")
    assert bool(entry.tag & allocators.Tag.ENDS_UNSEEN) == elusive


def searched(path):
    with open(path, "rb") as file:
        return allocators.wanted().run([file.fileno()])


def test_a_new_that_only_calls_malloc_costs_no_probe():
    provider = allocators.Provider(searched(SYSTEM / "libstdc++.so.6"), executable=False)
    assert provider.forwards_new and provider.entries == []


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_no_probe_lies_in_a_restartable_sequence(build, linker):
    path = build("heap_per_cpu.c", "-shared", f"-fuse-ld={linker}")
    listing = subprocess.check_output([needs.tool("nm"), path], text=True).splitlines()
    symbols = {line.split()[-1]: line.split()[0] for line in listing}
    (way_out,) = searched(path).function("malloc").exits
    assert way_out.site.address == int(symbols["section_end"], 16)
