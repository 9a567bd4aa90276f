"""Each parser that we wrote, run as the worker runs it, and what its result must satisfy."""

import itertools
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from iced_x86 import Decoder, Mnemonic

from ebpfprof.common import wire
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.runtimes.go.x86_64 import GoOnX86
from ebpfprof.worker.job import Success, reply_type
from ebpfprof.worker.jobs.perf_map import SymbolizeJit
from ebpfprof.worker.jobs.sites import FindSites
from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from ebpfprof.worker.unwind.table import TableBuilder
from tests.fuzz import seeds
from tests.unit.worker.handmade_elf import in_memory

_KEYS = itertools.count()
_REWRITES = [each.perf_map_rewrites for each in all_runtimes().values() if each.perf_map_rewrites]


class Target(NamedTuple):
    seeds: Callable[[], Iterable[bytes]]
    parse: Callable[[bytes], int]
    """Returns how much it found. It may raise BadBinary, and nothing else."""


def cfi(image):
    with in_memory(image) as elf:
        table, (starts, ends) = unwind_table(elf), function_ranges(elf)
    assert (starts < ends).all() and (ends[:-1] <= starts[1:]).all()
    return _rows(table)


def usdt(image):
    with in_memory(image) as elf:
        markers = _answer(FindSites(markers=["*"]), elf.fd).markers
    for marker in markers:
        # Only a no-op may be probed, and the kernel may count only inside the file.
        assert Decoder(64, image[marker.site.offset :][:16]).decode().mnemonic == Mnemonic.NOP
        assert 0 <= marker.site.semaphore < len(image)
        assert all(abs(argument.size) in (0, 1, 2, 4, 8) for argument in marker.site.arguments)
    return len(markers)


def gopclntab(patch):
    elf, addresses = seeds.go_program(patch[:1]).patched(patch[1:])
    builder = TableBuilder(int(addresses[0]))
    GoOnX86().add_unwind_rows(builder, elf, None)
    _rows(builder.finish())
    if (functions := GoFunctions.of(elf)) is None:
        return 0
    functions.find("main.main")
    chains = [chain for _, chain in functions.symbols(addresses)]
    wire.encode(Success(chains))
    return len(chains)


def perf_map(text):
    """The file grows in two steps, as under a compiler that is still writing."""
    key, rewrites = -1 - next(_KEYS), _REWRITES[len(text) % len(_REWRITES)]
    addresses = np.array([0, 2**64 - 1, *seeds.hex_numbers(text)[:64]], np.uint64)
    since = np.full(len(addresses), len(text) // 2, np.int64)
    with open(os.memfd_create("map"), "wb", buffering=0) as file:
        for part in (text[: len(text) // 2], text[len(text) // 2 :]):
            file.write(part)
            found = _answer(SymbolizeJit(key, addresses, since, rewrites), file.fileno())
        at_once = SymbolizeJit(-1 - next(_KEYS), addresses, since, rewrites)
        assert _named(found) == _named(at_once.run([file.fileno()]))
    return sum(symbol.named for symbol in _named(found))


def _named(found):
    return [found.symbols[index] for index in found.indexes]


def _answer(job, fd):
    """The reply as the collector gets it."""
    (reply,) = wire.Decoder(reply_type(type(job))).feed(wire.encode(Success(job.run([fd]))))
    return reply.result


def _rows(table):
    assert (np.diff(table.pcs.astype(np.int64)) > 0).all()
    assert table.rule_indexes[-1] == 0 and table.rule_indexes.max() < len(table.rules)
    return len(table.pcs) - 1


TARGETS = {
    "cfi": Target(seeds.cfi, cfi),
    "usdt": Target(seeds.usdt, usdt),
    "gopclntab": Target(seeds.gopclntab, gopclntab),
    "perf_map": Target(seeds.perf_map, perf_map),
}
