"""Rules that are derived from machine code, against the compiler's CFI and known stubs."""

import subprocess

import iced_x86
import numpy as np
import pytest

from ebpfprof.common.unwind_rules import Kind, Saved
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import function_ranges, unwind_table
from tests import needs
from tests.binary.handmade_elf import TEXT, elf_image, in_memory
from tests.binary.unwind_stepper import rule_at
from tests.needs import LIBRARIES


def instructions(elf, starts, ends):
    padding = (iced_x86.Mnemonic.NOP, iced_x86.Mnemonic.INT3)
    return np.array(
        [
            instruction.ip
            for start, end in zip(starts, ends, strict=True)
            for instruction in iced_x86.Decoder(64, elf.read(start, end - start), ip=start)
            if instruction.mnemonic not in padding
        ]
    )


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
    assert np.mean(derived["kind"] != Kind.NONE) > 0.97

    # With a frame pointer, the same CFA can be told from either of two registers.
    same_form = (derived["kind"] == Kind.CFA) & (truth["kind"] == Kind.CFA)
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
    assert set(rules["kind"]) == {Kind.ROOT}


def test_all_of_gmps_assembly_is_covered():
    with needs.file(f"{LIBRARIES}/libgmp.so.10").open("rb") as file:
        elf = ElfFile(file.fileno())
        text = elf.section_header(".text")
        addresses = instructions(elf, [text.address], [text.address + text.size])
        assert np.mean(rule_at(unwind_table(elf), addresses)["kind"] == Kind.NONE) < 0.001


@pytest.mark.parametrize(
    "flags",
    [
        ["-fuse-ld=lld"],
        ["-fuse-ld=lld", "-Wl,-z,force-ibt"],
        ["-Wl,--no-ld-generated-unwind-info"],
        ["-Wl,--no-ld-generated-unwind-info,-z,ibtplt"],
    ],
    ids=" ".join,
)
def test_plts_without_cfi(build, flags):
    with build("cfi_tour.c", *flags).open("rb") as file:
        elf = ElfFile(file.fileno())
        table = unwind_table(elf)
        for section in (s for s in elf.sections if s.name.startswith(".plt")):
            height = 16 if section.name == ".plt" else 8
            for instruction in iced_x86.Decoder(64, elf.contents(section), ip=section.address):
                if instruction.mnemonic == iced_x86.Mnemonic.NOP:
                    continue
                rule = rule_at(table, instruction.ip)
                pushed = rule["kind"] == Kind.PLT and instruction.ip & 15 >= rule["cfa_addend"]
                assert rule["cfa_offset"] + 8 * pushed == height
                height = 8 if instruction.mnemonic == iced_x86.Mnemonic.JMP else height
                height -= instruction.stack_pointer_increment


def heights(tmp_path, assembly):
    """The CFA's distance from sp at each instruction, or None where there is no rule."""
    source, code = tmp_path / "code.s", tmp_path / "code.o"
    source.write_text(assembly + "\n")
    subprocess.run([needs.tool("as"), source, "-o", code], check=True)
    with in_memory(code.read_bytes()) as elf:
        text = elf.section(".text").data
    with in_memory(elf_image(text, {})) as elf:
        rules = rule_at(unwind_table(elf), instructions(elf, [TEXT], [TEXT + len(text)]))
    return [rule["cfa_offset"] if rule["kind"] == Kind.CFA else None for rule in rules]


@pytest.mark.parametrize(
    ("assembly", "expected"),
    [
        ("push %rbx; call *%rax; push %rbp; pop %rbp; ret", [8, 16, 8, 16, 8]),
        (
            "push %rbx; lock orl $0, 8(%rsp); movss %xmm0, -4(%rsp); pop %rbx; ret",
            [8, 16, 16, 16, 8],
        ),
        ("push %rbx; jmp *%rax; xor %ebx, %ebx; pop %rbx; ret", [8, 16, 16, 16, 8]),
        ("jz 1f; push %rax; 1: ret", [None] * 3),
        ("1: push %rax; jnz 1b; ud2", [None] * 3),
        ("xor %ebx, %ebx; ret", [None] * 2),
        ("pop %rax; pop %rax; ret", [None] * 3),
    ],
    ids=["no return", "stores", "switch", "two heights", "growing", "unsaved", "mid-function"],
)
def test_only_sure_rules_are_given(tmp_path, assembly, expected):
    assert heights(tmp_path, assembly) == expected
