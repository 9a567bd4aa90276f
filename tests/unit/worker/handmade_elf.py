"""Writes small ELF files and call frame information byte by byte."""

import os
import struct
from contextlib import contextmanager

from ebpfprof.worker.elf.file import ElfFile

TEXT = 0x1000
SHT_NOTE, SHF_COMPRESSED = 7, 0x800
STANDARD_CIE = bytes([0x0C, 7, 8, 0x90, 1])


@contextmanager
def in_memory(image):
    fd = os.memfd_create("elf")
    try:
        os.write(fd, image)
        yield ElfFile(fd)
    finally:
        os.close(fd)


def uleb(value):
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def sleb(value):
    if -0x40 <= value < 0x40:
        return bytes([value & 0x7F])
    return bytes([value & 0x7F | 0x80]) + sleb(value >> 7)


def eh_frame(fdes, initial=STANDARD_CIE):
    """From (start, size, program). Addresses are absolute."""
    cie = bytes(4) + b"\x01zR\0\x01\x78\x10\x01\x03" + initial
    parts = [struct.pack("<I", len(cie)) + cie]
    at = len(parts[0])
    for start, size, program in fdes:
        parts.append(struct.pack("<IIIIB", 13 + len(program), at + 4, start, size, 0) + program)
        at += len(parts[-1])
    return b"".join(parts) + bytes(4)


def note(owner, kind, data):
    padded = (part + bytes(-len(part) % 4) for part in (owner + b"\0", data))
    return struct.pack("<III", len(owner) + 1, len(data), kind) + b"".join(padded)


def elf_image(text, sections):
    """One executable segment at TEXT, and sections by name: bytes, or (flags, bytes)."""
    names = b"\0" + b"".join(name.encode() + b"\0" for name in [*sections, ".shstrtab"])
    body, headers = text, [bytes(64)]
    for name, contents in {**sections, ".shstrtab": names}.items():
        flags, data = contents if isinstance(contents, tuple) else (0, contents)
        kind = SHT_NOTE if name.startswith(".note") else 1
        name_at = names.index(b"\0" + name.encode() + b"\0") + 1
        place = (TEXT + len(body), len(data))
        headers.append(struct.pack("<IIQQQQIIQQ", name_at, kind, flags, 0, *place, 0, 0, 1, 0))
        body += data
    start = struct.pack(
        "<16sHHIQQQIHHHHHH",
        *(b"\x7fELF\x02\x01\x01", 3, 62, 1, 0, 64, TEXT + len(body), 0),
        *(64, 56, 1, 64, len(headers), len(headers) - 1),
    )
    start += struct.pack("<IIQQQQQQ", 1, 5, TEXT, TEXT, TEXT, len(text), len(text), 0x1000)
    return start.ljust(TEXT, b"\0") + body + b"".join(headers)
