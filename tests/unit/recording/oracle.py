"""Random samples, and what any view of them must say, worked out the slow and obvious way."""

import random
from collections import Counter

from ebpfprof.common.symbols import Symbol
from ebpfprof.recording.model import PROFILES, ModuleKind, Unmeasured, UnwindStatus
from ebpfprof.recording.selection import Selection
from tests.synthetic import SECOND, Frame, Sample

FRAMES = [
    *(Frame(f"f{n % 5}", file="app.c", line=10 + n) for n in range(8)),
    Frame("f0", "libother.so"),
    Frame("f1", file="app.c", line=3, inlined=(Symbol("f2", "app.h", 4), Symbol("in", "app.h", 9))),
    Frame(None, "stripped", address=0xE1310),
    Frame("schedule", "kernel", ModuleKind.KERNEL),
    Frame("eval_loop", "python3", ModuleKind.INTERPRETER),
    Frame("handler", "[python]", ModuleKind.MANAGED, "app.py", 7),
    Frame(None, "[anon]", ModuleKind.MANAGED, address=0x7F00),
]
THREADS = [("app", 1, 1, "app"), ("app", 1, 2, "io"), ("app", 5, 5, "app"), ("db", 9, 9, "io")]


def random_samples(seed, count=300, seconds=5, profile="cpu"):
    """Roughly in time order, some of them very late."""
    rng = random.Random(seed)
    stacks, samples = [[]], []
    for index in range(count):
        base = rng.choice(stacks)
        stacks.append(base[: rng.randint(0, len(base))] + rng.choices(FRAMES, k=rng.randint(0, 12)))
        stack = rng.choice(list(Unmeasured)) if rng.random() < 0.05 else rng.choice(stacks)
        ending = rng.choice(list(UnwindStatus)) if rng.random() < 0.2 else UnwindStatus.COMPLETE
        milliseconds = seconds * 1000 * index // count
        if rng.random() < 0.1:
            milliseconds = rng.randint(0, milliseconds)
        weight = rng.choice([1, 1000, rng.randrange(1, 1 << 40)])
        thread = rng.choice(THREADS)
        samples.append(Sample(stack, weight, milliseconds / 1000, *thread, profile, ending))
    return samples


def random_selection(seed, seconds=5):
    rng = random.Random(seed)
    grain = rng.choice([g for g in (1, 1000, 60_000, 3_600_000) if g < seconds * 1000])
    start, end = sorted(rng.randrange(0, seconds * 1000 + 1, grain) * 10**6 for _ in range(2))
    return {
        "pids": rng.choice([(), (), (1,), (5, 9)]),
        "threads": rng.choice([(), (), ("io",), ("5", "2")]),
        "start_ns": rng.choice([None, start, start]),
        "end_ns": rng.choice([None, end, end]),
        "lines": rng.random() < 0.3,
        "interpreter_frames": rng.random() < 0.3,
    }


def selected(samples, **filters):
    wanted = Selection(**filters)
    start = 0 if PROFILES[wanted.profile].level else wanted.start_ns or 0
    return [
        sample
        for sample in samples
        if sample.profile == wanted.profile
        and (not wanted.pids or sample.pid in wanted.pids)
        and (not wanted.threads or {sample.thread, str(sample.tid)} & set(wanted.threads))
        and start <= round(sample.time * SECOND)
        and (wanted.end_ns is None or round(sample.time * SECOND) < wanted.end_ns)
    ]


def texts(sample, lines=False, interpreter_frames=False, **_):
    """The process and the frames of a sample, as the folded format spells them."""
    if isinstance(sample.stack, Unmeasured):
        return [sample.process, f"[{sample.stack.name.lower()}]"]
    found = [sample.process] + ["[truncated]"] * (sample.ending != UnwindStatus.COMPLETE)
    managed = any(frame.kind == "managed" and frame.function for frame in sample.stack)
    for frame in sample.stack:
        if frame.kind == "interpreter" and managed and not interpreter_frames:
            continue
        for symbol in (frame, *frame.inlined):
            name = symbol.function or f"{frame.module}+{frame.address:#x}"
            if lines and symbol.line:
                name += f" ({symbol.file}:{symbol.line})"
            found.append(name + "_[k]" * (frame.kind == "kernel"))
    return found


def folded(samples, **filters):
    stacks = Counter()
    for sample in selected(samples, **filters):
        stacks[";".join(texts(sample, **filters))] += sample.weight
    return {stack: weight for stack, weight in stacks.items() if weight}
