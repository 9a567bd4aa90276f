"""The few types of the running kernel that our objects are relocated against.

libbpf would read and search all of the kernel's for each object, which takes as long as the
verifier. The format is described in the kernel's Documentation/bpf/btf.rst.
"""

import ctypes
import functools
import os
import struct

from ebpfprof.capture.kernel.libbpf import checked, library

# The RELOCATED structs of bpf/, but for those that one of these embeds.
_ROOTS = (
    *(b"task_struct", b"mm_struct", b"pid", b"xol_area", b"uprobe_task", b"return_instance"),
    *(b"vm_area_struct", b"file", b"cfs_rq", b"rq"),
    *(b"css_set", b"cgroup_subsys_state", b"cgroup", b"kernfs_node"),
)
_ENUMS = (b"cgroup_subsys_id",)
_POINTER, _ARRAY, _STRUCT, _UNION, _ENUM = range(2, 7)
_TRIPLE = struct.Struct("<3I")  # struct btf_type, btf_member or btf_array


@functools.cache
def path() -> bytes | None:
    """Of a file of BTF, for the life of this process. None leaves the search to libbpf."""
    lib = library()
    kernel, few = lib.btf__load_vmlinux_btf(), lib.btf__new_empty()
    try:
        if not (kernel and few):
            return None
        copier = _Copier(kernel, few)
        for names, kind in (_ROOTS, _STRUCT), (_ENUMS, _ENUM):
            for name in names:
                copier.copy(checked(lib.btf__find_by_name_kind(kernel, name, kind)))
        size = ctypes.c_uint()
        raw = lib.btf__raw_data(few, ctypes.byref(size))
        fd = os.memfd_create("ebpfprof-types")
        os.write(fd, ctypes.string_at(raw, size.value))
        return b"/proc/self/fd/%d" % fd
    except OSError:
        return None
    finally:
        lib.btf__free(kernel)
        lib.btf__free(few)


class _Copier:
    """Copies a type with all that it embeds. To a relocation, any pointer is as good as another."""

    def __init__(self, source: int, target: int) -> None:
        self._source, self._target = source, target
        self._copies: dict[int, int] = {}

    def copy(self, type_id: int) -> int:
        if type_id not in self._copies:
            plain = checked(library().btf__resolve_type(self._source, type_id))
            self._copies[type_id] = (
                checked(self._add(plain)) if plain == type_id else self.copy(plain)
            )
        return self._copies[type_id]

    def _add(self, type_id: int) -> int:
        lib, source, target = library(), self._source, self._target
        at = lib.btf__type_by_id(source, type_id)
        name, info, size = _TRIPLE.unpack(ctypes.string_at(at, _TRIPLE.size))
        kind, has_bit_fields = info >> 24 & 0x1F, info >> 31
        if kind == _POINTER:
            return int(lib.btf__add_ptr(target, 0))
        if kind == _ARRAY:
            element, index, count = _following(at, 1)[0]
            return int(lib.btf__add_array(target, self.copy(index), self.copy(element), count))
        if kind not in (_STRUCT, _UNION):
            return int(lib.btf__add_type(target, source, at))
        members = [
            (n, self.copy(member), bits) for n, member, bits in _following(at, info & 0xFFFF)
        ]
        begin = lib.btf__add_struct if kind == _STRUCT else lib.btf__add_union
        added = checked(begin(target, lib.btf__name_by_offset(source, name), size))
        for name, member, bits in members:
            place = (bits & 0xFFFFFF, bits >> 24) if has_bit_fields else (bits, 0)
            checked(
                lib.btf__add_field(target, lib.btf__name_by_offset(source, name), member, *place)
            )
        return added


def _following(at: int, count: int) -> list[tuple[int, ...]]:
    return list(_TRIPLE.iter_unpack(ctypes.string_at(at + _TRIPLE.size, count * _TRIPLE.size)))
