"""Expressions are built at import time, without BTF, so they hold a copy of one constant."""

from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD


def test_python_and_bpf_agree_on_the_absent_word():
    assert int(ABSENT_WORD) == 1 << types_of("gc").enum("gc_word")["ABSENT_BIT"]
