"""Arming is timed on a loop of calls to an empty function with an entry and a return probe. The
costs of a hit are those that ebpfprof calibrates with an empty program.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.figures import Figure
from tests import profiling
from tests.integration.probes.running import tallying

TITLE = "Probes"
_SECONDS = "1.5"


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "pace"
    subprocess.run(["gcc", "-O2", Path(__file__).with_name("pace.c"), "-o", program], check=True)
    words = ["--", program, "4"]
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
    flags = ["--heap", "off", "--calls", "step"]
    each = float(profiling.run(folder / "out", [program, _SECONDS], flags).stdout)
    yield Figure("A call under `--calls`", f"{each:,.0f} ns", "", "", None)
