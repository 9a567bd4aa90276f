"""The system's libbpf, bound with ctypes."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

_PRINT = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
_WARNING = 0
_MAX_MESSAGE_BYTES = 16 << 20

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "libbpf_set_print": (c_void_p, [_PRINT]),
    "libbpf_register_prog_handler": (c_int, [c_char_p, c_int, c_int, c_void_p]),
    "libbpf_num_possible_cpus": (c_int, []),
    "bpf_object__open_file": (c_void_p, [c_char_p, c_void_p]),
    "bpf_object__load": (c_int, [c_void_p]),
    "bpf_object__close": (None, [c_void_p]),
    "bpf_object__btf": (c_void_p, [c_void_p]),
    "bpf_object__next_map": (c_void_p, [c_void_p, c_void_p]),
    "bpf_object__next_program": (c_void_p, [c_void_p, c_void_p]),
    "bpf_map__name": (c_char_p, [c_void_p]),
    "bpf_map__fd": (c_int, [c_void_p]),
    "bpf_map__type": (c_int, [c_void_p]),
    "bpf_map__btf_key_type_id": (c_uint, [c_void_p]),
    "bpf_map__btf_value_type_id": (c_uint, [c_void_p]),
    "bpf_map__max_entries": (c_uint, [c_void_p]),
    "bpf_map__set_max_entries": (c_int, [c_void_p, c_uint]),
    "bpf_map__initial_value": (c_void_p, [c_void_p, c_void_p]),
    "bpf_map__reuse_fd": (c_int, [c_void_p, c_int]),
    "bpf_program__name": (c_char_p, [c_void_p]),
    "bpf_program__section_name": (c_char_p, [c_void_p]),
    "bpf_program__fd": (c_int, [c_void_p]),
    "bpf_program__set_autoload": (c_int, [c_void_p, ctypes.c_bool]),
    "bpf_program__set_expected_attach_type": (c_int, [c_void_p, c_int]),
    "bpf_program__set_attach_target": (c_int, [c_void_p, c_int, c_char_p]),
    "bpf_raw_tracepoint_open": (c_int, [c_char_p, c_int]),
    "bpf_link_create": (c_int, [c_int, c_int, c_int, c_void_p]),
    "bpf_iter_create": (c_int, [c_int]),
    "bpf_prog_test_run_opts": (c_int, [c_int, c_void_p]),
    "bpf_map_lookup_elem": (c_int, [c_int, c_char_p, c_void_p]),
    "bpf_map_update_elem": (c_int, [c_int, c_char_p, c_char_p, c_uint64]),
    "bpf_map_delete_elem": (c_int, [c_int, c_char_p]),
    "bpf_map_get_next_key": (c_int, [c_int, c_char_p, c_void_p]),
    "btf__raw_data": (c_void_p, [c_void_p, c_void_p]),
    "btf__parse_elf": (c_void_p, [c_char_p, c_void_p]),
    "btf__load_vmlinux_btf": (c_void_p, []),
    "btf__new": (c_void_p, [c_void_p, c_uint]),
    "btf__new_empty": (c_void_p, []),
    "btf__free": (None, [c_void_p]),
    "btf__find_by_name_kind": (c_int, [c_void_p, c_char_p, c_uint]),
    "btf__resolve_type": (c_int, [c_void_p, c_uint]),
    "btf__type_by_id": (c_void_p, [c_void_p, c_uint]),
    "btf__name_by_offset": (c_char_p, [c_void_p, c_uint]),
    "btf__add_type": (c_int, [c_void_p, c_void_p, c_void_p]),
    "btf__add_ptr": (c_int, [c_void_p, c_int]),
    "btf__add_array": (c_int, [c_void_p, c_int, c_int, c_uint]),
    "btf__add_struct": (c_int, [c_void_p, c_char_p, c_uint]),
    "btf__add_union": (c_int, [c_void_p, c_char_p, c_uint]),
    "btf__add_field": (c_int, [c_void_p, c_char_p, c_int, c_uint, c_uint]),
}

warnings: list[str] = []
"""What libbpf has complained of, the verifier's log included. Only with EBPFPROF_DEBUG."""


def _keep_warning(level: int, pattern: bytes, arguments: int) -> int:
    if level == _WARNING:
        text = ctypes.create_string_buffer(_MAX_MESSAGE_BYTES)
        ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), pattern, c_void_p(arguments))
        warnings.append(text.value.decode(errors="replace"))
    return 0


_printer = _PRINT(_keep_warning)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libbpf.so.1", use_errno=True)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    # libbpf has a thousand lines to say about each object, and a callback for each takes time.
    loaded.libbpf_set_print(_printer if os.environ.get("EBPFPROF_DEBUG") else _PRINT())
    return loaded


def checked(result: int) -> int:
    """Turns libbpf's negative error numbers into exceptions."""
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result
