"""The names of the kernel's functions. Asking for each is far quicker than reading kallsyms."""

import contextlib
import re
from itertools import islice

from ebpfprof.arch import ABI
from ebpfprof.capture.kernel.bpf import Bpf

# On older kernels a few hundred per-CPU variables come before `_text`.
_KALLSYMS_HEAD_LINES = 5000
# An unknown address, the padding in front of a function, and the borders of sections.
_NOT_A_FUNCTION = re.compile(
    r"0x.*|__(pfx|cfi)_.*|_[se]?(init)?text|_.*_(text|thunk)_(start|end)|__(start|stop|end)_.*"
)


class KernelSymbols:
    def __init__(self, bpf: Bpf) -> None:
        loaded = bpf.load("kernel_names")
        self._program, self._answer = loaded.programs["name_address"], loaded.maps["kernel_name"]

    def functions_at(self, addresses: list[int]) -> list[str]:
        """Each one's symbol, which is empty if the address is in no function."""
        answer, symbols = self._answer.view(), []
        for address in addresses:
            self._program.run(address)
            symbol = re.split(rb"[ \0]", answer.tobytes(), maxsplit=1)[0].decode(errors="replace")
            symbol = re.sub(*ABI.kernel_alias, symbol).removeprefix("__pi_")
            symbols.append("" if _NOT_A_FUNCTION.fullmatch(symbol) else symbol)
        return symbols


def text_address(kallsyms: str = "/proc/kallsyms") -> int | None:
    """The address of `_text`, or None if kernel.kptr_restrict hides it."""
    with contextlib.suppress(OSError), open(kallsyms, "rb") as lines:
        for line in islice(lines, _KALLSYMS_HEAD_LINES):
            if line.endswith(b" _text\n"):
                return int(line.split()[0], 16) or None
    return None
