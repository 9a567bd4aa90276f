"""Debug info that dwz has split between a file and a supplement that a package's files share.

symbolic knows no supplements, so the two forms that point into one are recast as standard forms
of the same size. That changes the abbreviations alone, and not a single debugging entry.
"""

import os
import re
from collections.abc import Iterator, Mapping

import numpy as np

from ebpfprof.worker.elf.encoding import Cursor, Malformed
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.symbolize.dwarf_image import Contents, all_units, dwarf_sections

# Forms as LEB128 numbers, which may be padded to keep their length.
_REF_ADDR, _STRP, _DATA4, _STRX4 = b"\x10", b"\x0e", b"\x06", b"\x28"
_GNU_REF_ALT, _GNU_STRP_ALT = b"\xa0\x3e", b"\xa1\x3e"
_LONG_REF_ADDR, _LONG_STRX4 = b"\x90\x00", b"\xa8\x00"
_SEC_OFFSET, _LINE_STRP, _IMPLICIT_CONST = b"\x17", b"\x1f", b"\x21"
_NUMBER = re.compile(rb"[\x80-\xff]*[\x00-\x7f]")
_MAX_LINK = 4096 + 64


def link(elf: ElfFile) -> tuple[str, str] | None:
    """The path and the build id of the supplement."""
    header = elf.section_header(".gnu_debugaltlink")
    if header is None or header.size > _MAX_LINK:
        return None
    path, _, build_id = elf.read_at(header.offset, header.size).partition(b"\0")
    return (os.fsdecode(path), build_id.hex()) if build_id else None


def views(sections: Mapping[str, Contents], supplement: ElfFile) -> Iterator[dict[str, Contents]]:
    """Two sets of sections. An inlined function has its name in one or the other.

    A reference to another unit is an offset from the start of .debug_info, and only one of the
    two files can come first there.
    """
    shared = dwarf_sections(supplement)
    strings, shared_strings = sections.get("str", b"")[:], shared.get("str", b"")[:]
    # An offset into the supplement's strings serves as an index into a table of every offset.
    offsets = np.arange(len(strings), len(strings) + len(shared_strings), dtype="<u4")
    common = {**sections, "str": strings + shared_strings, "str_offsets": offsets.tobytes()}
    abbreviations = _recast(sections["abbrev"][:], {_GNU_STRP_ALT: _LONG_STRX4})
    yield common | {"abbrev": abbreviations}
    if "info" in shared and "abbrev" in shared:
        # The supplement's line tables are left behind, so nothing may point at them.
        forms = {_STRP: _STRX4, _SEC_OFFSET: _DATA4, _LINE_STRP: _DATA4}
        theirs = _recast(shared["abbrev"][:], forms)
        ours = _recast(abbreviations, {_REF_ADDR: _DATA4, _GNU_REF_ALT: _LONG_REF_ADDR})
        info = _moved_abbreviations(shared["info"][:], len(ours))
        yield common | {"abbrev": ours + theirs, "info": info + sections["info"][:]}


def _recast(table: bytes, forms: Mapping[bytes, bytes]) -> bytes:
    numbers = _NUMBER.findall(table)
    at = 0
    try:
        while at < len(numbers):
            if numbers[at] == b"\0":
                at += 1
                continue
            at += 3  # The code, the tag, and whether there are children.
            while numbers[at] != b"\0":
                form = numbers[at + 1]
                numbers[at + 1] = forms.get(form, form)
                at += 3 if form == _IMPLICIT_CONST else 2
            at += 2
    except IndexError as error:
        raise Malformed from error
    return b"".join(numbers)


def _moved_abbreviations(info: bytes, distance: int) -> bytes:
    moved = bytearray(info)
    for start, _ in all_units(info):
        at = start + (8 if Cursor(info, start + 4).integer(2) >= 5 else 6)
        offset = (Cursor(info, at).integer(4) + distance) % 2**32
        moved[at : at + 4] = offset.to_bytes(4, "little")
    return bytes(moved)
