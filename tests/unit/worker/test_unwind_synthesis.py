"""Rules that are derived from machine code, against the compiler's CFI and known stubs."""

import numpy as np
import pytest

from ebpfprof.common.unwind_rules import RuleKind, Saved
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from tests import needs
from tests.needs import LIBRARIES
from tests.unit.worker.assembled import instructions
from tests.unit.worker.handmade_elf import in_memory
from tests.unit.worker.unwind_stepper import rule_at


@pytest.mark.parametrize("name", ["libz.so.1", "libgmp.so.10", "ld-linux-x86-64.so.2"])
def test_derived_rules_equal_the_cfi_that_was_hidden(name):
    image = needs.file(f"{LIBRARIES}/{name}").read_bytes()
    with in_memory(image) as elf:
        addresses = instructions(elf, *(bounds.tolist() for bounds in function_ranges(elf)))
        truth = rule_at(unwind_table(elf), addresses)
        hidden = bytearray(image)
        section = elf.section_header(".eh_frame")
        hidden[section.offset : section.offset + section.size] = bytes(section.size)
    with in_memory(hidden) as elf:
        assert len(function_ranges(elf)[0]) == 0
        derived = rule_at(unwind_table(elf), addresses)
    assert np.mean(derived["kind"] != RuleKind.NONE) > 0.97

    # With a frame pointer, the same CFA can be told from either of two registers.
    same_form = (derived["kind"] == RuleKind.CFA) & (truth["kind"] == RuleKind.CFA)
    same_form &= derived["cfa_register"] == truth["cfa_register"]
    assert np.mean(same_form) > 0.96
    wrong = same_form & (derived["cfa_offset"] != truth["cfa_offset"])
    for register in ("ra", "fp", "base"):
        saved, offset = f"{register}_saved", f"{register}_offset"
        on_stack = (derived[saved] == Saved.AT_CFA) & (truth[saved] == Saved.AT_CFA)
        wrong |= same_form & on_stack & (derived[offset] != truth[offset])
    assert [hex(address) for address in addresses[wrong]] == []


def test_the_loader_starts_at_a_root():
    with needs.file(f"{LIBRARIES}/ld-linux-x86-64.so.2").open("rb") as file:
        elf = ElfFile(file.fileno())
        starts, _ = function_ranges(elf)
        end = int(starts[starts > elf.entry][0])
        rules = rule_at(unwind_table(elf), instructions(elf, [elf.entry], [end]))
    assert set(rules["kind"]) == {RuleKind.ROOT}


def test_all_of_gmps_assembly_is_covered():
    with needs.file(f"{LIBRARIES}/libgmp.so.10").open("rb") as file:
        elf = ElfFile(file.fileno())
        text = elf.section_header(".text")
        addresses = instructions(elf, [text.address], [text.address + text.size])
        assert np.mean(rule_at(unwind_table(elf), addresses)["kind"] == RuleKind.NONE) < 0.001
