"""Makes a `Target` of a job's descriptors, with what earlier snapshots have left."""

import os
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ebpfprof.common.files import Identity
from ebpfprof.worker.elf.file import unless_corrupt
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.target import Binary, Target, modules_of

if TYPE_CHECKING:
    from ebpfprof.worker.jobs.snapshot import TakeSnapshot

_MOST_BINARIES = 512
_MOST_SERIES = 16

_binaries: OrderedDict[Hashable, tuple[Binary | None, list[int]]] = OrderedDict()
_kept: OrderedDict[int, dict[Hashable, Any]] = OrderedDict()


def open_target(job: "TakeSnapshot", files: Sequence[int]) -> Target:
    (mem, pagemap, maps), rest = files[:3], iter(files[3:])
    mapped = [(each, [next(rest) for _ in range(each.descriptors)]) for each in job.files]
    memory = Memory(mem, pagemap, maps, {each.id: own[0] for each, own in mapped})
    binaries = [(each.id, _binary(own)) for each, own in mapped if each.is_binary]
    modules = modules_of(memory, ((file, binary) for file, binary in binaries if binary))
    kept = _kept[job.series] = _kept.pop(job.series, {})
    if len(_kept) > _MOST_SERIES:
        _kept.popitem(last=False)
    return Target(memory, modules, job.stack_pointers, kept)


def _binary(files: list[int]) -> Binary | None:
    key = tuple(map(Identity.of, files))
    if key not in _binaries:
        own = list(map(os.dup, files))
        _binaries[key] = unless_corrupt(Binary, own), own
    _binaries.move_to_end(key)
    if len(_binaries) > _MOST_BINARIES:
        for descriptor in _binaries.popitem(last=False)[1][1]:
            os.close(descriptor)
    return _binaries[key][0]
