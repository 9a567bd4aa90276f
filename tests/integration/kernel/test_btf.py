"""What Python reads from the BTF of our objects."""

from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.kernel.maps import pack
from ebpfprof.recording.model import UnwindStatus


def test_members_are_packed_and_unpacked_by_name():
    types = types_of("core")
    record = pack({"stack": 2**63, "weight": -5, "tid": 7}, types.struct("event"))
    unpacker = types.unpacker("event", "stack", "weight", "pid", "tid")
    assert unpacker.unpack_from(record) == (2**63, -5, 0, 7)


def test_an_enum_becomes_a_class_without_its_prefix():
    status = types_of("core").enum_class("unwind_status", "UNWIND_")
    assert status(UnwindStatus.TOO_DEEP).name == "TOO_DEEP"
