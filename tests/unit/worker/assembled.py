"""What the unit and the integration tests of test_unwind_synthesis.py share."""

import iced_x86
import numpy as np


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
