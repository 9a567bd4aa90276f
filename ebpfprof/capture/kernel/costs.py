"""The time that BPF programs have measured themselves to take: `costs` in bpf/include/output.h."""

from ebpfprof.capture.kernel.bpf import BpfObject


def charged(core: BpfObject, profile_id: int) -> tuple[int, int]:
    """The calls and nanoseconds that have been charged to a profile so far."""
    per_cpu = core.maps["costs"].get(profile_id)
    return int(per_cpu["calls"].sum()), int(per_cpu["nanoseconds"].sum())


def bpf_seconds(core: BpfObject) -> float:
    return sum(charged(core, profile)[1] for profile in range(core.maps["costs"].entries)) / 1e9
