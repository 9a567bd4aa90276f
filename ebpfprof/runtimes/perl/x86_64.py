"""Finds a function of Perl that has no symbol in a stripped binary."""

import iced_x86 as iced

from ebpfprof.arch import ABI
from ebpfprof.arch.x86_64.listing import Listing
from ebpfprof.runtimes.perl.offsets import OFFSETS
from ebpfprof.runtimes.perl.worker import PerlHooks
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.elf.records import own_relocations
from ebpfprof.worker.symbolize.sources import SymbolSources

_JUMP_BUFFER_BYTES = 200


class PerlOnX86(PerlHooks):
    def find_settings(self, series: str, elf: ElfFile, sources: SymbolSources) -> dict[str, int]:
        """Of the functions that pp_entertry calls or jumps to, S_docatch alone has a frame that is
        large enough for a sigjmp_buf."""
        listing = Listing(elf, sources)
        caller = listing.address("Perl_pp_entertry") or _pointer_at(
            elf, listing.address("PL_ppaddr") + 8 * OFFSETS[series].entertry
        )
        for instruction in listing.function(caller):
            target = instruction.near_branch_target
            if target and target != caller and listing.start_of(target) == target:
                body = listing.function(target)
                if any(map(_reserves_jump_buffer, body)):
                    return {"docatch_start": target, "docatch_size": body[-1].next_ip - target}
        raise BadBinary("its function S_docatch cannot be found")


HOOKS = PerlOnX86()


def _reserves_jump_buffer(instruction: iced.Instruction) -> bool:
    return (
        (instruction.mnemonic, instruction.op0_register) == (iced.Mnemonic.SUB, iced.Register.RSP)
        and instruction.op1_kind == iced.OpKind.IMMEDIATE32TO64
        and instruction.immediate(1) >= _JUMP_BUFFER_BYTES
    )


def _pointer_at(elf: ElfFile, slot: int) -> int:
    relocations = own_relocations(elf, ABI.relative_relocation)
    addends = relocations["addend"][relocations["slot"] == slot]
    return int(addends[0]) if len(addends) else int.from_bytes(elf.read(slot, 8), "little")
