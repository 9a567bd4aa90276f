"""Lays names from debug info that was installed after a recording was made over that recording."""

import os
from contextlib import ExitStack, suppress
from itertools import compress

import numpy as np

from ebpfprof.common.errors import UserError
from ebpfprof.common.files import check_openat2, open_regular
from ebpfprof.common.remote.copies import LocalCopy, follow_arrivals
from ebpfprof.common.remote.mounts import leads_to_remote
from ebpfprof.common.stderr import warn
from ebpfprof.common.symbols import NameSource
from ebpfprof.recording.model import Module, ModuleKind, Names
from ebpfprof.recording.reader import Recording
from ebpfprof.worker.client import Worker
from ebpfprof.worker.client.debug_files import is_elf, open_debug_files
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.symbolize import RateDebugFiles, SymbolizeAddresses

_ELF_KINDS = (ModuleKind.NATIVE, ModuleKind.INTERPRETER)


def improve_names(recording: Recording) -> None:
    """The file is not changed. Whatever cannot be improved keeps the name that it has."""
    try:
        check_openat2()
    except UserError as error:
        warn(f"{error.cause} {error.remedy}")
    with Worker(on_demand=True) as worker:
        for module, source in recording.modules():
            if module.kind in _ELF_KINDS and source < NameSource.DEBUG_INFO:
                with ExitStack() as opened:
                    files = _candidates(module)
                    for file in files:
                        opened.callback(os.close, file)
                    _improve(recording, module, source, worker, list(filter(is_elf, files)))


def _candidates(module: Module) -> list[int]:
    files = open_debug_files(None, module.path, module.build_id, module.debug_link)
    if module.path.startswith("/"):
        with suppress(OSError):
            if not leads_to_remote(module.path) or _answers(module.path):
                files.insert(0, open_regular(module.path))
    follow_arrivals(wait=True)
    return files


def _answers(path: str) -> bool:
    (copy := LocalCopy(path)).discard()
    return copy.identity is not None


def _improve(
    recording: Recording, module: Module, source: NameSource, worker: Worker, files: list[int]
) -> None:
    rating = RateDebugFiles(module.build_id, bool(module.debug_link))
    # Root parses no file. Other users read the headers here, which spares most reports a worker.
    offers = worker.call(rating, files) if files and os.geteuid() == 0 else rating.run(files)
    on_server = module.build_id and os.environ.get("DEBUGINFOD_URLS")
    if isinstance(offers, Failure) or not (on_server or any(offer > source for offer in offers)):
        return
    frames, addresses = recording.frames_of(module.id)
    if not len(frames):
        return
    crc = module.debug_link_crc if module.debug_link else None
    job = SymbolizeAddresses(module.name, addresses, recorded=(module.build_id, crc))
    found = worker.call(job, list(compress(files, offers)))
    if isinstance(found, Failure) or found.source <= source:
        return
    # If the binary is gone, so are its FDEs and PLT: there the recording knows better.
    better = [n for n, chain in enumerate(found.symbols[: len(frames)]) if chain and chain[0].named]
    symbols = [found.symbols[n] for n in better]
    recording.overlay(Names(module.id, found.source, frames[np.array(better, np.int64)], symbols))
