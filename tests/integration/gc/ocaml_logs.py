"""Reads the pauses from OCaml's own event logs, in nanoseconds."""

import struct

ENVIRONMENT = {
    "OCAML_EVENTLOG_ENABLED": "1",
    "OCAML_RUNTIME_EVENTS_START": "1",
    "OCAML_RUNTIME_EVENTS_PRESERVE": "1",
}
INSTRUMENTED = ["-runtime-variant", "i"]
"""Version 4 keeps a log only if it is compiled with this."""


def pauses(folder, version):
    (path,) = folder.glob("*.eventlog" if version == 4 else "*.events")
    return _four(path) if version == 4 else _five(path)


def _spans(events):
    """Each outermost span's length, its phase, and the phases within it."""
    depth, phases, start = 0, [], 0
    for time, begins, phase in events:
        if begins and not depth:
            phases, start = [], time
        phases.append(phase)
        if not (depth := depth + (1 if begins else -1)):
            yield time - start, phases[0], phases[1:]


def _four(path):
    """From caml/eventlog.h. A minor collection of an empty heap scans no roots, and is none."""
    major, minor, local_roots = 8, 24, 25
    data, at, events = path.read_bytes(), 8, []
    while at < len(data):
        time, _, kind, phase = struct.unpack_from("<QIIH", data, at)
        at += 16 + (2, 2, 10, 9, 8)[kind]
        if kind < 2 and phase in (major, minor, local_roots):
            events.append((time, kind == 0, phase))
    return [ns for ns, phase, within in _spans(events) if phase == major or local_roots in within]


def _five(path):
    """From caml/runtime_events.h. The first domain's ring must not have wrapped."""
    begin, end, major, minor = 2, 3, 6, 11
    with path.open("rb") as file:
        *_, headers, data, _ = struct.unpack("<8Q", file.read(64))
        file.seek(headers)
        head, tail = struct.unpack("<2Q", file.read(16))
        assert head == 0
        file.seek(data)
        words, at, events = struct.unpack(f"<{tail}Q", file.read(8 * tail)), 0, []
    while at < tail:
        if (kind := words[at] >> 49 & 0x1F) in (begin, end):
            events.append((words[at + 1], kind == begin, words[at] >> 36 & 0x1FFF))
        at += words[at] >> 54
    return [ns for ns, phase, within in _spans(events) if phase == major or minor in within]
