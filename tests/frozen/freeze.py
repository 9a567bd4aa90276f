"""Stops a program, and keeps what the product reads of it during a replay."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ebpfprof.capture.process import procfs
from ebpfprof.common.unwind_rules import RULE, UnwindTable
from ebpfprof.worker.jobs.symbolize import SymbolizeAddresses
from ebpfprof.worker.jobs.tables import BuildTable
from tests import needs
from tests.frozen import ptrace
from tests.frozen.case import Call, Case, Code, File, Row, Thread
from tests.frozen.replay import FrozenProcess, compile_walk, replaying

_WAITS_FOR_INPUT = {"0", "7", "23", "270", "271"}  # read, poll, select, pselect6, ppoll
_SHORTEST_PART = 7


class _LiveProcess(FrozenProcess):
    """Fills its case with whatever it is asked for."""

    def __init__(
        self, case: Case, memory: int, files: dict[str, int], private: Sequence[Path]
    ) -> None:
        super().__init__(case)
        self.tables: dict[str, UnwindTable] = {}
        self._memory, self._files = memory, files
        # Memory that was freed and partly used again holds the starts and the ends of paths.
        cuts = [
            (text, size)
            for text in map(str, private)
            for size in range(_SHORTEST_PART, len(text) + 1)
        ]
        parts = {part for text, size in cuts for part in (text[:size], text[-size:])}
        spellings = (part.encode(code) for part in parts for code in ("utf-8", "utf-32-le"))
        self._private = sorted(spellings, key=len, reverse=True)

    def page(self, address: int, size: int) -> bytes:
        try:
            data = os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            data = b""
        self.case.pages[address] = self._scrubbed(data)
        return super().page(address, size)

    def answer(self, job: Any, file: str) -> Any:
        reply, frozen = job.run([self._files[file]]), self.case.files[file]
        if isinstance(job, BuildTable):
            self.tables[file] = reply
            return reply
        if isinstance(job, SymbolizeAddresses):
            for address, symbols in zip(job.addresses.tolist(), reply.symbols, strict=True):
                frozen.symbols[address] = [type(each)(each.function) for each in symbols]
        else:
            encoded = self._scrubbed(msgspec.msgpack.encode(reply))
            frozen.replies[type(job).__name__] = msgspec.msgpack.decode(encoded)
        return super().answer(job, file)

    def _scrubbed(self, data: bytes) -> bytes:
        for path in self._private:
            data = data.replace(path, b"x" * len(path))
        return data


@contextlib.contextmanager
def live(pid: int, case: Case, private: Sequence[Path] = ()) -> Iterator[_LiveProcess]:
    """A process that maps no more code, for `replaying`. Copies lack the `private` paths."""
    with contextlib.ExitStack() as cleanup:
        memory, files = cleanup.enter_context(open(f"/proc/{pid}/mem", "rb")).fileno(), {}
        for mapped in procfs.executable_mappings(pid, pid, 0):
            name = os.path.basename(mapped.path) if mapped.inode else None
            case.code.append(Code(mapped.start, mapped.end, mapped.offset, name))
            if name:
                case.files[name] = File(name)
                files[name] = cleanup.enter_context(open(mapped.path, "rb")).fileno()
        yield _LiveProcess(case, memory, files, private)


def freeze(program: Path, script: Path | None, folder: Path) -> Case:
    """`folder` is scratch space."""
    prefixes = {program.parent.parent, program.resolve().parent.parent}
    private = [folder, needs.REPOSITORY, needs.TOOLS, *prefixes]
    with (
        _stopped(program, script, folder) as (pid, case),
        live(pid, case, private) as process,
        replaying(process, compile_walk(folder)) as replay,
    ):
        for thread in case.threads:
            replay.walk(thread)
    for name, file in case.files.items():
        file.rows = _rows_at(process.tables[name], list(file.symbols))
    return case


@contextlib.contextmanager
def _stopped(program: Path, script: Path | None, folder: Path) -> Iterator[tuple[int, Case]]:
    """Runs a scene until all its threads wait. See docs/frozen-stacks.md for what it prints."""
    command = [program, *([Path(shutil.copy(script, folder)).name] if script else [])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env={}, **pipes) as scene:
        try:
            heading = json.loads(scene.stdout.readline())
            told = [json.loads(scene.stdout.readline()) for _ in range(heading["threads"])]
            threads = [_thread(scene.pid, each["tid"], each["calls"]) for each in told]
            yield scene.pid, Case(threads, [], runtime=heading.get("runtime"))
        finally:
            scene.kill()


def _thread(pid: int, tid: int, calls: list[list[Any]]) -> Thread:
    while procfs.read(tid, "syscall").split()[0] not in _WAITS_FOR_INPUT:
        time.sleep(0.01)
    with ptrace.traced(tid):
        thread = ptrace.thread(pid, tid)
    # It goes back to the same wait.
    while procfs.read(tid, "syscall").split()[0] in ("running", "-1"):
        time.sleep(0.01)
    command = [needs.tool("eu-stack"), "--quiet", "-1", "-n", "0", "-p", str(tid)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    thread.calls = [Call(*call) for call in calls]
    thread.return_addresses = [int(pc, 16) for pc in re.findall(r"^#\d+ +(0x\w+)", listing, re.M)]
    return thread


def _rows_at(table: UnwindTable, addresses: list[int]) -> list[Row]:
    """The rows around these addresses, with nothing known in between."""
    rules = table.rules
    found = np.searchsorted(table.pcs, np.array(addresses, np.int64) - table.origin, "right") - 1
    kept = {index + step for index in found.tolist() for step in (-1, 0, 1)}
    rows = []
    for index in sorted((kept | {index + 1 for index in kept}) & set(range(len(table.pcs)))):
        rule = rules[table.rule_indexes[index] if index in kept else 0]
        members = {name: int(rule[name]) for name in RULE.names if rule[name]}
        rows.append(Row(table.origin + int(table.pcs[index]), members))
    return rows
