"""Generated CIEs and FDEs, in each of their encodings, give the rows that they were made from."""

import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from tests.unit.worker.handmade_elf import TEXT, elf_image, in_memory, sleb, uleb
from tests.unit.worker.unwind_stepper import rule_at

SIZE = 64
POINTERS = {0x00: "Q", 0x02: "H", 0x03: "I", 0x04: "Q", 0x0B: "i", 0x1A: "h", 0x1B: "i", 0x1C: "q"}
PC_RELATIVE = 0x10
CIES = st.fixed_dictionaries(
    {
        "version": st.sampled_from([1, 3, 4]),
        "code_factor": st.sampled_from([1, 2, 4]),
        "data_factor": st.sampled_from([-8, -4, -1]),
        "pointer": st.sampled_from(sorted(POINTERS)),
        "letters": st.sampled_from(["R", "RS", "PLR", "LR", "PR"]),
        "long": st.booleans(),
        "padding": st.integers(0, 7),
    }
)


class Section:
    """.eh_frame lies at address 0 here. .debug_frame has no augmentation, but a 64-bit form."""

    def __init__(self, is_eh):
        self.is_eh, self.data = is_eh, b""

    def add_cie(self, cie):
        body = bytes([cie["version"]]) + f"z{cie['letters']}".encode() * self.is_eh + b"\0"
        body += b"\x08\0" * (cie["version"] == 4)
        body += uleb(cie["code_factor"]) + sleb(cie["data_factor"]) + b"\x10"
        if self.is_eh:
            known = {"R": bytes([cie["pointer"]]), "P": b"\x9b1234", "L": b"\x1b", "S": b""}
            arguments = b"".join(known[letter] for letter in cie["letters"])
            body += uleb(len(arguments)) + arguments
        body += b"\x0c\x07\x08\x90" + uleb(-8 // cie["data_factor"])
        return self._add(cie, 0 if self.is_eh else -1, body)

    def add_fde(self, cie, cie_at, start, program):
        if not self.is_eh:
            return self._add(cie, cie_at, struct.pack("<QQ", start, SIZE) + program)
        start -= len(self.data) + 8 if cie["pointer"] & PC_RELATIVE else 0
        body = struct.pack(f"<2{POINTERS[cie['pointer']]}", start, SIZE)
        body += b"\x04LSDA" if "L" in cie["letters"] else b"\0"
        return self._add(cie, len(self.data) + 4 - cie_at, body + program)

    def _add(self, cie, identifier, body):
        at, body = len(self.data), body + bytes(cie["padding"])
        if cie["long"] and not self.is_eh:
            self.data += struct.pack("<iQq", -1, len(body) + 8, identifier) + body
        else:
            self.data += struct.pack("<Ii", len(body) + 4, identifier) + body
        return at


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(is_eh=st.booleans(), cies=st.lists(CIES, min_size=1, max_size=3), data=st.data())
def test_generated_entries(is_eh, cies, data):
    section, expected = Section(is_eh), {}
    placed = [(cie, section.add_cie(cie)) for cie in cies]
    starts = range(TEXT, TEXT + 6 * SIZE, SIZE)
    for start in data.draw(st.permutations(starts)):
        (cie, at), steps = data.draw(st.sampled_from(placed)), data.draw(st.integers(1, 15))
        # After some steps of code, rbp is three steps of data from the CFA.
        section.add_fde(cie, at, start, bytes([0x40 + steps, 0x86, 3]))
        pushed_at = start + steps * cie["code_factor"]
        expected |= {pushed_at - 1: (8, -8, 0), pushed_at: (8, -8, 3 * cie["data_factor"])}
    name = ".eh_frame" if is_eh else ".debug_frame"
    with in_memory(elf_image(bytes(6 * SIZE), {name: section.data})) as elf:
        table, ranges = unwind_table(elf), function_ranges(elf)
    assert [bounds.tolist() for bounds in ranges] == [[*starts], [s + SIZE for s in starts]]
    fields = ["cfa_offset", "ra_offset", "fp_offset"]
    assert {pc: rule_at(table, pc)[fields].item() for pc in expected} == expected
