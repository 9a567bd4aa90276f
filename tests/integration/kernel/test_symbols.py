import random
from contextlib import closing
from pathlib import Path

import pytest

from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.capture.kernel.symbols import KernelSymbols, text_address
from ebpfprof.worker.jobs.symbolize import SymbolizeKernel
from tests import needs

KALLSYMS = """\
0000000000000000 A fixed_percpu_data
ffffffff81000010 T not_text
ffffffff81000000 T _text
ffffffff81000300 T _etext
"""


@pytest.fixture
def kernel():
    needs.root()
    with closing(Bpf(lean=True)) as bpf:
        yield KernelSymbols(bpf)


def listed_functions():
    rows = map(str.split, Path("/proc/kallsyms").read_text().splitlines())
    return {row[2]: int(row[0], 16) for row in rows if row[1] in "tT"}


def test_functions_have_the_names_that_kallsyms_lists(kernel):
    listed = listed_functions()
    wanted = random.Random(1).sample(sorted(name for name in listed if name[:4] == "tcp_"), 50)
    assert kernel.functions_at([listed[name] + 1 for name in wanted]) == wanted


def test_only_addresses_inside_a_function_get_its_name(kernel):
    listed = listed_functions()
    padding = [listed[name] for name in listed if name == "__pfx_tcp_sendmsg"]
    outside = [0, 4096, listed["_etext"], 2**64 - 4096, *padding]
    assert kernel.functions_at(outside) == [""] * len(outside)


def test_a_system_call_is_not_named_after_its_32_bit_alias(kernel):
    listed = listed_functions()
    calls = [name.removeprefix("__x64") for name in listed if name.startswith("__x64_sys_")]
    calls = [call for call in calls if call in ("_sys_getpid", "_sys_sched_yield", "_sys_read")]
    found = kernel.functions_at([listed[f"__x64{call}"] for call in calls])
    assert [name.removeprefix("__x64").removeprefix("__do") for name in found] == calls
    assert len(calls) == 3


def test_code_that_is_loaded_later(kernel):
    if read_setting("/proc/sys/net/core/bpf_jit_kallsyms") == "0":
        pytest.skip("this kernel does not name BPF programs")
    with closing(Bpf(lean=True)):
        programs = {n: at for n, at in listed_functions().items() if n.endswith("_follow_fork")}
        ours = kernel.functions_at(list(programs.values()))
    assert set(ours) & programs.keys()


def test_symbols_become_frames():
    found = SymbolizeKernel([0x110, 0x105], ["__do_sys_getpid.isra.0", ""]).run([])
    names = [(symbol.function, symbol.named) for (symbol,) in found.symbols]
    assert names == [("__do_sys_getpid", True), ("kernel+0x105", False)]


def test_addresses_hidden_by_kptr_restrict(tmp_path):
    path = tmp_path / "kallsyms"
    assert text_address(path) is None
    path.write_text(KALLSYMS)
    assert text_address(path) == 0xFFFFFFFF81000000
    path.write_text("".join(f"{0:016}{line[16:]}\n" for line in KALLSYMS.splitlines()))
    assert text_address(path) is None
