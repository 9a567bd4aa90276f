import subprocess

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from ebpfprof.output.formats._pprof_pb2 import DESCRIPTOR
from tests import needs


def test_the_pprof_classes_are_generated_from_the_current_proto(tmp_path):
    """Descriptors are compared, because the Python around them depends on protoc's version."""
    command = [needs.tool("protoc"), f"--descriptor_set_out={tmp_path / 'set'}", DESCRIPTOR.name]
    subprocess.run(command, cwd=needs.REPOSITORY, check=True)
    [current] = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in current.message_type:
        for field in message.field:
            field.ClearField("json_name")
    assert FileDescriptorProto.FromString(DESCRIPTOR.serialized_pb) == current
