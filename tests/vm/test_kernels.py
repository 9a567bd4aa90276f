"""The product on Debian's own kernels. Emulation is slow, so each is booted once."""

import re
from pathlib import Path

import pytest

from tests import bookshop, needs
from tests.integration.install.prefix import installed_prefix
from tests.profiling import EBPFPROF
from tests.vm import guest

# The installation's BPF was compiled by ziglang, and the checkout's by clang.
SCRIPT = """
env -u PYTHONPATH "$1/bin/ebpfprof" doctor >$OUT/ziglang.txt
ebpfprof doctor >$OUT/clang.txt
ebpfprof run --no-web --hz 199 --max-overhead off -o /tmp/shop.ebpfprof -- "$0" 6
cp /tmp/shop.ebpfprof $OUT
"""
UPROBES = {
    "6.1": "without multi links",
    "6.12": "with multi links",
}

pytestmark = pytest.mark.timeout(700)


@pytest.fixture(scope="module", params=guest.CHOSEN)
def visit(request, tmp_path_factory):
    prefix = installed_prefix(tmp_path_factory.getbasetemp())
    out = tmp_path_factory.mktemp("guest")
    command = ["sh", "-ec", SCRIPT, needs.file(bookshop.PROGRAM), prefix]
    result = guest.run(request.param, command, out=out, timeout=540)
    assert result.status == 0, result.stderr + "".join(map(Path.read_text, out.glob("*.txt")))
    assert f"Linux version {request.param}." in result.kernel_log
    return request.param, out


def test_a_profile_has_complete_named_stacks(visit):
    _, out = visit
    folded = bookshop.check_recording(EBPFPROF, out / "shop.ebpfprof", samples=100)
    assert re.search(r";hash_password;.*;do_syscall_64_\[k\];", folded)


@pytest.mark.parametrize("compiler", ["clang", "ziglang"])
def test_doctor_loads_every_program_and_finds_what_this_kernel_has(visit, compiler):
    series, out = visit
    text = (out / f"{compiler}.txt").read_text()
    # Debian's `uname -r` says 6.1.0.
    assert int(re.search(rf"Linux {series}\.(\d+)", text)[1]) >= 36
    assert re.search(r"ok +BPF programs", text)
    assert re.search(r"ok +other programs .*calls, .*gc, .*heap, .*pools", text)
    assert re.search(rf"ok +uprobes +{UPROBES[series]}", text)
