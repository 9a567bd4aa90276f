"""The flags that JIT runtimes need before their frames have names."""

from ebpfprof.capture.kernel.host import Check
from ebpfprof.common.runtimes import all_runtimes


def flags_needed() -> str:
    needs = [f"{each.title} with {each.needs}" for each in all_runtimes().values() if each.needs]
    return "\n".join(["`run` sets these. To attach, start", *needs])


CHECKS = [Check("JIT flags", flags_needed, optional=True)]
