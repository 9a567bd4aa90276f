import random

import numpy as np

from ebpfprof.common.symbols import NameSource
from ebpfprof.worker.client import Worker
from ebpfprof.worker.jobs import symbolize as names
from ebpfprof.worker.jobs.symbolize import SymbolizeKernel, kernel_text_address
from tests import needs
from tests.unit.worker.naming import opened

TEXT = 0xFFFFFFFF81000000
KALLSYMS = """\
0000000000000000 A fixed_percpu_data
ffffffff81000000 T _stext
ffffffff81000000 T _text
ffffffff81000000 T startup_64
ffffffff81000100 T __pfx___x64_sys_getpid
ffffffff81000110 t __do_sys_getpid.isra.0
ffffffff81000200 T __ia32_sys_sync
ffffffff81000200 T __x64_sys_sync
ffffffff81000300 T _etext
ffffffff82000000 D jiffies
ffffffffc0002000 t xfs_last\t[xfs]
ffffffffc0000000 t xfs_first\t[xfs]
ffffffffc0900000 t bpf_prog_1234_walk\t[bpf]
"""


def name(path, addresses):
    offsets = np.array([(address - TEXT) % 2**64 for address in addresses], np.uint64)
    with opened(path) as files:
        found = SymbolizeKernel(offsets).run(files)
    return found.source, [symbol.function if symbol.named else None for (symbol,) in found.symbols]


def test_only_addresses_inside_a_function_get_its_name(tmp_path):
    (tmp_path / "kallsyms").write_text(KALLSYMS)
    truth = {
        TEXT - 1: None,
        TEXT + 0xFF: "startup_64",
        TEXT + 0x105: None,
        TEXT + 0x110: "__do_sys_getpid",
        TEXT + 0x2FF: "__x64_sys_sync",
        TEXT + 0x300: None,
        0xFFFFFFFF82000008: None,
        0xFFFFFFFFC0001800: "xfs_first",
        0xFFFFFFFFC0002010: "xfs_last",
        0xFFFFFFFFC0100000: None,
        0xFFFFFFFFC0900040: "bpf_prog_1234_walk",
        0xFFFFFFFFC0A00000: None,
    }
    assert name(tmp_path / "kallsyms", truth) == (NameSource.SYMTAB, list(truth.values()))
    with opened(tmp_path / "kallsyms") as (file,):
        assert kernel_text_address(file) == TEXT


def test_a_module_that_is_loaded_later(tmp_path, monkeypatch):
    monkeypatch.setattr(names, "_KALLSYMS_SECONDS", 0)
    path = tmp_path / "kallsyms"
    path.write_text(KALLSYMS)
    assert name(path, [0xFFFFFFFFC0500010])[1] == [None]
    path.write_text(KALLSYMS + "ffffffffc0500000 t tun_get\t[tun]\n")
    assert name(path, [0xFFFFFFFFC0500010])[1] == ["tun_get"]


def test_addresses_hidden_by_kptr_restrict(tmp_path):
    path = tmp_path / "kallsyms"
    path.write_text("".join(f"{0:016}{line[16:]}\n" for line in KALLSYMS.splitlines()))
    assert name(path, [TEXT, TEXT + 0x110]) == (NameSource.NONE, [None, None])
    with opened(path) as (file,):
        assert kernel_text_address(file) is None


def test_the_running_kernel_through_the_unprivileged_worker():
    needs.root()
    with open("/proc/kallsyms") as lines:
        rows = [line.split() for line in lines]
    calls = {row[2]: int(row[0], 16) for row in rows if row[2].startswith("tcp_") and row[1] == "T"}
    wanted = random.Random(1).sample(sorted(name for name in calls if "." not in name), 50)
    with opened("/proc/kallsyms") as files, Worker() as worker:
        text = kernel_text_address(files[0])
        offsets = np.array([calls[name] + 1 - text for name in wanted], np.uint64)
        found = worker.call(SymbolizeKernel(offsets), files)
    assert [symbol.function for (symbol,) in found.symbols] == wanted
