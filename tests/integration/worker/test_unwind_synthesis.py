"""Rules that are derived from machine code, against the compiler's CFI and known stubs."""

import subprocess

import iced_x86
import pytest

from ebpfprof.common.unwind_rules import RuleKind
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import unwind_table
from tests import needs
from tests.unit.worker.assembled import instructions
from tests.unit.worker.handmade_elf import TEXT, elf_image, in_memory
from tests.unit.worker.unwind_stepper import rule_at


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
                pushed = rule["kind"] == RuleKind.PLT and instruction.ip & 15 >= rule["cfa_addend"]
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
    return [rule["cfa_offset"] if rule["kind"] == RuleKind.CFA else None for rule in rules]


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
