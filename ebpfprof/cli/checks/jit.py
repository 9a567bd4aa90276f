"""The flags that JIT runtimes need before their frames have names."""

from ebpfprof.capture.kernel.host import Check


def flags_needed() -> str:
    from ebpfprof.capture.runtimes.registry import runtime_classes

    needs = [f"{kind.title} with {kind.needs}" for kind in runtime_classes().values() if kind.needs]
    return "\n".join(["`run` sets these. To attach, start", *needs])


CHECKS = [Check("JIT flags", flags_needed, optional=True)]
