"""A loop of calls to an empty function, or of page faults, times itself by its own CPU clock. Each
slowdown is the median of 7 alternating pairs of 2 s, beside the same for two bare runs. The windows
have an entry and a return probe and the default budget, which the CPU sampler shares. The costs of
a hit are those that ebpfprof calibrates with an empty program.
"""

import json
import statistics
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.figures import Figure, alternate, median_ratio
from tests import profiling
from tests.probes.running import tallying

TITLE = "Probes and page faults"
_PAIRS = 7
_SECONDS = "2"


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "pace"
    subprocess.run(["gcc", "-O2", Path(__file__).with_name("pace.c"), "-o", program], check=True)
    arming, costs = [], []

    def bare(kind: str) -> float:
        return float(subprocess.check_output([program, kind, _SECONDS]))

    def profiled(kind: str, *flags: str) -> float:
        command = [program, kind, _SECONDS]
        return float(profiling.run(folder / "out", command, ["--force", *flags]).stdout)

    def windowed() -> float:
        words = ["--force", "--", program, "calls", _SECONDS]
        with tallying(folder, "run", *words, probes=["step", "step:return"]) as profile:
            each = float(profile.process.stdout.readline())
            profile.finish()
        seen = json.loads(profile.path.with_suffix(".json").read_text())
        arming.append(
            seen["arming_ns"] / (seen["windows"][-1]["end"] - seen["windows"][0]["since"])
        )
        costs.append(seen["costs"])
        return each

    for what, kind, ours in (
        ("Slowdown of a tight loop under windows", "calls", windowed),
        ("Slowdown of a loop of page faults, default flags", "faults", lambda: profiled("faults")),
    ):
        alone = partial(bare, kind)
        times = alternate(_PAIRS, ours=ours, bare=alone, again=alone)
        slowdown, noise = (
            median_ratio(times[side], times["bare"]) - 1 for side in ("ours", "again")
        )
        yield Figure(what, f"{slowdown:.1%}", f"bare: {noise:.1%}", "at most 5%", slowdown <= 0.05)
    share = statistics.median(arming)
    yield Figure("Arming and disarming, of wall time", f"{share:.2%}", "", "under 1%", share < 0.01)
    for kind, what in (
        ("emulated", "A hit on an emulated instruction"),
        ("stepped", "A hit on a single-stepped one"),
        ("returning", "A return probe, on top of its entry"),
    ):
        yield Figure(what, f"{statistics.median(c[kind] for c in costs):,.0f} ns", "", "", None)
    each = profiled("calls", "--heap", "off", "--calls", "step")
    yield Figure("A call under `--calls`", f"{each:,.0f} ns", "", "", None)
