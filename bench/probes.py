"""A loop that does nothing but take page faults times itself by its own CPU clock, under `ebpfprof
run` with default flags. The slowdown is the median of 7 alternating pairs of 1.5 s, beside the same
for two bare runs. Arming is timed on a loop of calls to an empty function with an entry and a
return probe. The costs of a hit are those that ebpfprof calibrates with an empty program.
"""

import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.figures import Figure, alternate, median_ratio
from tests import profiling
from tests.probes.running import tallying

TITLE = "Probes and page faults"
_PAIRS = 7
_SECONDS = "1.5"


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "pace"
    subprocess.run(["gcc", "-O2", Path(__file__).with_name("pace.c"), "-o", program], check=True)
    shown = []

    def bare() -> float:
        return float(subprocess.check_output([program, "faults", _SECONDS]))

    def profiled(kind: str = "faults", *flags: str) -> float:
        profile = profiling.run(folder / "out", [program, kind, _SECONDS], ["--force", *flags])
        shown.append(profile.report["overhead"])
        return float(profile.stdout)

    times = alternate(_PAIRS, ours=profiled, bare=bare, again=bare)
    loss, noise = (median_ratio(times[side], times["bare"]) - 1 for side in ("ours", "again"))
    ours = f"{loss:+.1%}; shown as {statistics.median(shown):.1%}"
    yield Figure("Time of a loop of page faults", ours, f"bare against bare {noise:+.1%}", "", None)

    words = ["--", program, "calls", "4"]
    with tallying(folder, "run", *words, probes=["step", "step:return"]) as profile:
        profile.finish()
    seen = profile.seen
    share = seen["arming_ns"] / (seen["windows"][-1]["end"] - seen["windows"][0]["since"])
    yield Figure("Arming and disarming, of wall time", f"{share:.2%}", "", "under 1%", share < 0.01)
    for kind, what in (
        ("emulated", "A hit on an emulated instruction"),
        ("stepped", "A hit on a single-stepped one"),
        ("returning", "A return probe, on top of its entry"),
    ):
        yield Figure(what, f"{seen['costs'][kind]:,} ns", "", "", None)
    each = profiled("calls", "--heap", "off", "--calls", "step")
    yield Figure("A call under `--calls`", f"{each:,.0f} ns", "", "", None)
