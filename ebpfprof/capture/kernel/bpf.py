"""Loads our compiled BPF objects. Maps of the same name are shared between them."""

import contextlib
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ebpfprof.capture.kernel import kernel_types, libbpf
from ebpfprof.capture.kernel.btf import OBJECTS, Btf
from ebpfprof.capture.kernel.libbpf import checked, library
from ebpfprof.capture.kernel.maps import Map
from ebpfprof.common.errors import UserError

# struct bpf_test_run_opts, up to retval: sz, data_in, data_out, their sizes, ctx_in, ctx_out,
# their sizes, retval.
_RUN_OPTIONS = struct.Struct("<3Q2I2Q3I4x")
_RUN_ARGUMENTS = 4
_RING = 27
_TRACE_ITER = 28
ALL_WALKERS = 0xFFFF
_BODY, _SLOT = "_body", "_slot"  # See BODY_SLOT in bpf/include/kernel.h.
_SAMPLER_SLOT = "walk_sample_slot"
_SHARED_LATER = {"spare_walks", "samples", _SAMPLER_SLOT}
"""Maps that are shared like the core's, but that not every run needs."""


class _OpenOptions(ctypes.Structure):
    """struct bpf_object_open_opts, as far as we need it."""

    _fields_ = (
        ("sz", ctypes.c_size_t),
        ("unused", ctypes.c_uint64 * 5),
        ("btf_custom_path", ctypes.c_char_p),
    )


class Program:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def run(self, *arguments: int) -> None:
        """Runs a `raw_tp` program once, with `struct raw_arguments` as its context."""
        context = (ctypes.c_uint64 * _RUN_ARGUMENTS)(*arguments)
        options = ctypes.create_string_buffer(_RUN_OPTIONS.size)
        address, size = ctypes.addressof(context), ctypes.sizeof(context)
        _RUN_OPTIONS.pack_into(options, 0, _RUN_OPTIONS.size, 0, 0, 0, 0, address, 0, size, 0, 0)
        checked(library().bpf_prog_test_run_opts(self.fd, options))

    def attach_to_tracepoint(self, name: str | None = None) -> int:
        """A descriptor that keeps the program attached while it is open.

        A `tp_btf` program knows its tracepoint, and takes no name.
        """
        return checked(library().bpf_raw_tracepoint_open(name.encode() if name else None, self.fd))

    def iterate(self) -> None:
        """Runs an `iter` program, which must print nothing, on each of its objects."""
        with contextlib.ExitStack() as cleanup:
            link = checked(library().bpf_link_create(self.fd, 0, _TRACE_ITER, None))
            cleanup.callback(os.close, link)
            iterator = checked(library().bpf_iter_create(link))
            cleanup.callback(os.close, iterator)
            os.read(iterator, 1)


class BpfObject:
    """`bpf/probes/NAME.bpf.c`, loaded."""

    def __init__(
        self,
        name: str,
        settings: Mapping[str, Any],
        shared: Mapping[str, Map],
        *,
        entries: Mapping[str, int] | None = None,
        uprobe_type: int = 0,
        wanted: Callable[[str], bool] = lambda program: True,
        walkers: int = ALL_WALKERS,
    ) -> None:
        """`settings` that the object does not declare are ignored; `entries` resizes maps.

        `walkers` counts only if the object's walks are in bodies, which can be swapped.
        """
        lib = library()
        options = _OpenOptions(ctypes.sizeof(_OpenOptions), btf_custom_path=kernel_types.path())
        self._handle = lib.bpf_object__open_file(_object_path(name), ctypes.byref(options))
        if not self._handle:
            raise _refusal(name, ctypes.get_errno())
        self.types = Btf.from_handle(lib.bpf_object__btf(self._handle))
        self.bodies = [program for program, _ in self._each("program") if program.endswith(_BODY)]
        settings = {**settings, "loaded_walkers": walkers} if self.bodies else settings

        for map_name, handle in self._each("map"):
            if map_name.endswith(".rodata"):
                self._apply(settings, handle)
            elif map_name in shared:
                checked(lib.bpf_map__reuse_fd(handle, shared[map_name].fd))
            elif entries and map_name in entries:
                checked(lib.bpf_map__set_max_entries(handle, entries[map_name]))
            elif lib.bpf_map__type(handle) == _RING:
                larger = lib.bpf_map__max_entries(handle) * _ring_scale()
                checked(lib.bpf_map__set_max_entries(handle, larger))
        for program, handle in self._each("program"):
            checked(lib.bpf_program__set_autoload(handle, wanted(program)))
            if lib.bpf_program__section_name(handle) == b"uprobe":
                checked(lib.bpf_program__set_expected_attach_type(handle, uprobe_type))

        libbpf.warnings.clear()
        if (result := lib.bpf_object__load(self._handle)) < 0:
            lib.bpf_object__close(self._handle)
            raise _refusal(name, -result)
        self._fds: list[int] = []
        self.maps = {
            map_name: shared.get(map_name) or self._wrap(handle)
            for map_name, handle in self._each("map")
            if "." not in map_name
        }
        self.programs = {
            program: Program(self._keep(lib.bpf_program__fd(handle)))
            for program, handle in self._each("program")
            if wanted(program)
        }
        # libbpf has a descriptor of its own for each shared map: hundreds in all.
        lib.bpf_object__close(self._handle)
        for body in self.programs.keys() & self.bodies:
            slot = self.maps[body.removesuffix(_BODY) + _SLOT]
            slot.put(bytes(4), struct.pack("i", self.programs[body].fd))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _keep(self, fd: int) -> int:
        self._fds.append(os.dup(fd))
        return self._fds[-1]

    def _each(self, what: str) -> Iterator[tuple[str, int]]:
        following = getattr(library(), f"bpf_object__next_{what}")
        handle = None
        while handle := following(self._handle, handle):
            name = getattr(library(), f"bpf_{what}__name")(handle).decode()
            yield name.removeprefix(".data."), handle  # See GLOBAL in bpf/include/kernel.h.

    def _apply(self, settings: Mapping[str, Any], rodata: int) -> None:
        start = library().bpf_map__initial_value(rodata, ctypes.byref(ctypes.c_size_t()))
        for name, (offset, dtype) in self.types.variables(".rodata").items():
            if name in settings:
                value = np.zeros(1, dtype)
                value[0] = settings[name]
                ctypes.memmove(start + offset, value.ctypes.data, value.nbytes)

    def _wrap(self, handle: int) -> Map:
        lib = library()
        key, value = (
            self.types.dtype(type_id) if type_id else np.dtype(np.uint32)
            for type_id in (
                lib.bpf_map__btf_key_type_id(handle),
                lib.bpf_map__btf_value_type_id(handle),
            )
        )
        fd, entries = self._keep(lib.bpf_map__fd(handle)), lib.bpf_map__max_entries(handle)
        return Map(fd, lib.bpf_map__type(handle), entries, key, value)


class Bpf:
    """The core object, and the others that were loaded beside it."""

    def __init__(
        self, entries: Mapping[str, int] | None = None, /, *, lean: bool = False, **settings: Any
    ) -> None:
        """In a `lean` run, no program that walks is loaded before `require_walkers` is called."""
        self.lean, self._settings = lean, settings
        self.core = BpfObject("core", settings, {}, entries=entries)
        self._objects = [self.core]
        self._shared = dict(self.core.maps)
        self._walkers = None if lean else ALL_WALKERS
        self._body_loaders: list[Callable[..., BpfObject]] = []
        self._lock = threading.RLock()  # The arming thread loads objects too.

    def load(
        self,
        name: str,
        settings: Mapping[str, Any] | None = None,
        sharing: BpfObject | None = None,
        leave_out: Collection[str] = (),
        **how: Any,
    ) -> BpfObject:
        """It shares the core's maps, and those of `sharing`."""

        def is_kept(program: str) -> bool:
            return program.removesuffix(_BODY) not in leave_out

        def is_due(program: str) -> bool:
            return is_kept(program) and (self._walkers is not None or not program.endswith(_BODY))

        make: Callable[..., BpfObject]
        make = partial(BpfObject, name, {**self._settings, **(settings or {})}, **how)
        # A slot takes programs of one attach type, so each load has its own.
        theirs = sharing.maps.items() if sharing else ()
        with self._lock:
            shared = self._shared | {key: each for key, each in theirs if not key.endswith(_SLOT)}
            walkers = ALL_WALKERS if self._walkers is None else self._walkers
            self._objects.append(loaded := make(shared=shared, wanted=is_due, walkers=walkers))
            if bodies := set(filter(is_kept, loaded.bodies)):
                self._body_loaders.append(
                    partial(make, shared=loaded.maps, wanted=bodies.__contains__)
                )
            self._shared |= {key: each for key, each in loaded.maps.items() if key in _SHARED_LATER}
            if _SAMPLER_SLOT in loaded.maps.keys() - shared.keys() and not bodies:
                self.load("sampler")
        return loaded

    def require_walkers(self, walkers: int) -> None:
        """The first call loads just these. A later call that needs another one loads them all."""
        if self._walkers is None or walkers & ~self._walkers:
            with self._lock:
                self._walkers = walkers if self._walkers is None else ALL_WALKERS
                self._objects += [load(walkers=self._walkers) for load in self._body_loaders]

    def memory_bytes(self) -> int:
        maps = {found for loaded in self._objects for found in loaded.maps.values()}
        return sum(found.memory_bytes() for found in maps)

    def close(self) -> None:
        while self._objects:
            self._objects.pop().close()


def _ring_scale() -> int:
    """Rings are declared for a small host. More CPUs fill them faster."""
    cpus = os.cpu_count() or 1
    return 1 if cpus <= 8 else 2 if cpus <= 32 else 4


def _object_path(name: str) -> bytes:
    if not (path := OBJECTS / f"{name}.bpf.o").exists():
        raise UserError(
            f"The BPF object {name}.bpf.o is missing from this installation.",
            "Install ebpfprof again, or run `make bpf` in a checkout.",
        )
    return bytes(path)


def _refusal(name: str, number: int) -> UserError:
    if os.environ.get("EBPFPROF_DEBUG"):
        os.write(2, "".join(libbpf.warnings).encode())
    return UserError(
        f"The kernel refused the BPF object `{name}`: {os.strerror(number)}.",
        "EBPFPROF_DEBUG=1 shows the kernel's reason; report it with the output of `uname -a`.",
    )
