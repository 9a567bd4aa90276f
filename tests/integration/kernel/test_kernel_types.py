"""The few kernel types give the programs that all of the kernel's own would."""

import os
from contextlib import closing

from ebpfprof.capture.kernel import kernel_types
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.btf import OBJECTS
from ebpfprof.capture.process import procfs
from tests import needs


def program_tags():
    """The kernel's hash of each program's instructions, but for the descriptors of maps."""
    tags = {}
    with closing(Bpf()) as bpf:
        for path in OBJECTS.glob("[!.]*.bpf.o"):
            name = path.name.partition(".")[0]
            for each, program in bpf.load(name).programs.items():
                words = procfs.read(os.getpid(), f"fdinfo/{program.fd}").split()
                tags[name, each] = words[words.index("prog_tag:") + 1]
    return tags


def test_every_program_is_relocated_as_by_libbpf_alone(monkeypatch):
    needs.root()
    assert kernel_types.path()
    ours = program_tags()
    monkeypatch.setattr(kernel_types, "path", lambda: None)
    assert len(ours) > 20 and ours == program_tags()


def test_the_types_are_extracted_once_for_each_boot(monkeypatch, tmp_path):
    needs.root()
    monkeypatch.setenv("EBPFPROF_CACHE_DIR", str(tmp_path / "cache"))
    extract, read_kernel, reads = kernel_types._extract.__wrapped__, kernel_types._read_kernel, []
    monkeypatch.setattr(
        kernel_types, "_read_kernel", lambda key: reads.append(key) or read_kernel(key)
    )
    first = extract()
    assert extract() == first and len(reads) == 1

    (tmp_path / "cache/kernel.types").write_bytes(b"damaged")
    assert extract() == first and len(reads) == 2

    monkeypatch.setattr(kernel_types, "read_setting", lambda path: "another boot")
    assert extract().btf == first.btf and len(reads) == 3
