"""The messages of pprof's profile.proto, declared at run time so that building needs no protoc."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Fields are numbered from 1 in the order given; `*` marks a repeated one.
_MESSAGES = {
    "Profile": "sample_type:*ValueType sample:*Sample mapping:*Mapping location:*Location"
    " function:*Function string_table:*string drop_frames:int64 keep_frames:int64 time_nanos:int64"
    " duration_nanos:int64 period_type:ValueType period:int64 comment:*int64"
    " default_sample_type:int64",
    "ValueType": "type:int64 unit:int64",
    "Sample": "location_id:*uint64 value:*int64 label:*Label",
    "Label": "key:int64 str:int64 num:int64 num_unit:int64",
    "Mapping": "id:uint64 memory_start:uint64 memory_limit:uint64 file_offset:uint64"
    " filename:int64 build_id:int64 has_functions:bool has_filenames:bool has_line_numbers:bool"
    " has_inline_frames:bool",
    "Location": "id:uint64 mapping_id:uint64 address:uint64 line:*Line is_folded:bool",
    "Line": "function_id:uint64 line:int64",
    "Function": "id:uint64 name:int64 system_name:int64 filename:int64 start_line:int64",
}
_PACKAGE = "perftools.profiles"


def _profile_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="profile.proto", package=_PACKAGE, syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(fields.split(), 1):
            field_name, kind = declaration.split(":")
            field = message.field.add(name=field_name, number=number)
            field.label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            kind = kind.removeprefix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.Profile"))


Profile = _profile_class()
