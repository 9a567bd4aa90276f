"""The few types of the running kernel that our BPF objects need.

libbpf would read all 6 MB of the kernel's BTF for each object, at 20 ms a time. We extract what is
needed once for each boot, and cache it.
"""

import contextlib
import ctypes
import functools
import os
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p

import msgspec

from ebpfprof.capture.kernel.btf import Kind, read_type
from ebpfprof.capture.kernel.libbpf import checked, library
from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.common import cache

# The RELOCATED structs of bpf/, but for those that one of these embeds.
_ROOTS = (
    *(b"task_struct", b"mm_struct", b"pid", b"xol_area", b"uprobe_task", b"return_instance"),
    *(b"vm_area_struct", b"file", b"cfs_rq", b"rq", b"signal_struct"),
    *(b"css_set", b"cgroup_subsys_state", b"cgroup", b"kernfs_node"),
)
_ENUMS = (b"cgroup_subsys_id",)
_TRACING, _TRACE_ITER = 26, 28
_ATTACH_BTF_ID, _ATTACH_PROG_FD = 8, 9  # of struct bpf_prog_load_opts, in words of 32 bits


class _Extract(msgspec.Struct):
    key: str
    btf: bytes
    task_iterator: int
    """The kernel's id of the function that `iter/task` programs attach to."""


@functools.cache
def path() -> bytes | None:
    """Of a BTF file, for the life of this process. None leaves the search to libbpf."""
    if not (extract := _extract()):
        return None
    fd = os.memfd_create("ebpfprof-types")
    os.write(fd, extract.btf)
    library().libbpf_register_prog_handler(b"iter/task", _TRACING, _TRACE_ITER, _HANDLER)
    return b"/proc/self/fd/%d" % fd


@functools.cache
def _extract() -> _Extract | None:
    boot = read_setting("/proc/sys/kernel/random/boot_id")
    key = repr((boot, os.uname().release, os.uname().version, _ROOTS, _ENUMS))
    folder = cache.trusted_folder() if boot else None
    if folder:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cached = msgspec.msgpack.decode((folder / "kernel.types").read_bytes(), type=_Extract)
            if cached.key == key:
                return cached
    if (extract := _read_kernel(key)) and folder:
        cache.write(folder / "kernel.types", msgspec.msgpack.encode(extract))
    return extract


def _read_kernel(key: str) -> _Extract | None:
    lib = library()
    kernel, few = lib.btf__load_vmlinux_btf(), lib.btf__new_empty()
    try:
        if not (kernel and few):
            return None
        copier = _Copier(kernel, few)
        for names, kind in (_ROOTS, Kind.STRUCT), (_ENUMS, Kind.ENUM):
            for name in names:
                copier.copy(checked(lib.btf__find_by_name_kind(kernel, name, kind)))
        iterator = checked(lib.btf__find_by_name_kind(kernel, b"bpf_iter_task", Kind.FUNC))
        size = c_uint()
        raw = lib.btf__raw_data(few, ctypes.byref(size))
        return _Extract(key, ctypes.string_at(raw, size.value), iterator)
    except OSError:
        return None
    finally:
        lib.btf__free(kernel)
        lib.btf__free(few)


def _on_open(program: int) -> int:
    """libbpf reads the kernel's BTF for a tracing program, unless that targets another program."""
    return int(library().bpf_program__set_attach_target(program, 1, None))


def _before_load(_program: int, options: list[int]) -> int:
    """Replaces the placeholder of `_on_open` by the real target."""
    extract = _extract()
    assert extract
    options[_ATTACH_BTF_ID], options[_ATTACH_PROG_FD] = extract.task_iterator, 0
    return 0


_CALLBACKS = (
    CFUNCTYPE(c_int, c_void_p)(_on_open),
    CFUNCTYPE(c_int, c_void_p, POINTER(c_uint))(_before_load),
)
# struct libbpf_prog_handler_opts: sz, cookie, prog_setup_fn, prog_prepare_load_fn
_HANDLER = (c_void_p * 4)(32, 0, *(ctypes.cast(each, c_void_p) for each in _CALLBACKS))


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
        found = read_type(source, type_id)
        if found.kind == Kind.PTR:
            return int(lib.btf__add_ptr(target, 0))
        if found.kind == Kind.ARRAY:
            element, index, count = found.members[0]
            return int(lib.btf__add_array(target, self.copy(index), self.copy(element), count))
        if found.kind not in (Kind.STRUCT, Kind.UNION):
            return int(lib.btf__add_type(target, source, lib.btf__type_by_id(source, type_id)))
        members = [(name, self.copy(member), bits) for name, member, bits in found.members]
        begin = lib.btf__add_struct if found.kind == Kind.STRUCT else lib.btf__add_union
        name = lib.btf__name_by_offset(source, found.name)
        added = checked(begin(target, name, found.size_or_type))
        for name, member, bits in members:
            place = (bits & 0xFFFFFF, bits >> 24) if found.has_bit_fields else (bits, 0)
            checked(
                lib.btf__add_field(target, lib.btf__name_by_offset(source, name), member, *place)
            )
        return added
