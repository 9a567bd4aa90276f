"""`python -m MODULE ARGS` is ebpfprof with one more collector, which counts hits.

$TALLY holds its plan, and it writes what it saw to the plan's `out` at the end.
"""

import json
import os
import sys
import time
from pathlib import Path

from msgspec.structs import asdict

from ebpfprof.capture.collectors import registry
from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.probes.probe import Pacing, Probe, Stay
from ebpfprof.capture.probes.programs import LoadOptions
from ebpfprof.cli import main
from ebpfprof.common.collector_spec import CollectorSpec
from ebpfprof.recording.model import PROFILES
from ebpfprof.worker.jobs.sites import FindSites

PLAN = json.loads(os.environ.get("TALLY", "{}"))


class Tally(ProbeCollector):
    """A probe is `name`, `name:return`, `name:exit` or `provider:marker:usdt`."""

    name = "tally"
    pacing = Pacing(PLAN.get("wide", False), PLAN.get("linger_ns", 0))

    def __init__(self, context):
        super().__init__(context)
        self.windows, self.reasons, self.began = [], [], time.monotonic_ns()
        self.first, self.hindrances = None, []

    def paused(self, image, why):
        super().paused(image, why)
        self.hindrances.append(why.name.lower())

    def wanted(self):
        names = {probe.partition(":")[0]: 2 for probe in PLAN["probes"]}
        markers = [p.removesuffix(":usdt") for p in PLAN["probes"] if p.endswith(":usdt")]
        return FindSites(functions=names, exits=True, markers=markers)

    def choose(self, image, found):
        chosen = []
        self.first = self.first or image.pid
        if PLAN.get("only_first") and image.pid != self.first:
            return chosen
        for tag, probe in enumerate(PLAN["probes"]):
            stay = Stay.LINGER if probe in PLAN.get("linger", ()) else Stay.WINDOW
            for binary, sites in found.items():
                places = self.places(probe, sites)
                returning = probe.endswith(":return")
                chosen += [Probe("tally_hit", binary, at, tag, returning, stay) for at in places]
                if places:
                    break
        return chosen

    def places(self, probe, sites):
        name, _, kind = probe.partition(":")
        if probe.endswith(":usdt"):
            return [m.site for m in sites.markers if f"{m.provider}:{m.name}:usdt" == probe]
        if not (function := sites.function(name)):
            return []
        if kind == "exit":
            return [way_out.site for way_out in function.exits]
        return [function.paired if f"{name}:return" in PLAN["probes"] else function.entry]

    def load_options(self):
        return LoadOptions({"with_stacks": PLAN.get("stacks", False)})

    def window_closed(self, window):
        self.windows.append(asdict(window) | {"image": window.image.name, "pid": window.image.pid})

    def gave_up(self, image, reason):
        super().gave_up(image, reason)
        self.reasons.append(reason)

    def tick(self, now):
        super().tick(now)
        rows = self.bpf.maps["tallies"].view() if self.is_loaded else []
        seen = {
            "hits": {p: row["hits"].tolist() for p, row in zip(PLAN["probes"], rows, strict=False)},
            "sums": {p: row["sums"].tolist() for p, row in zip(PLAN["probes"], rows, strict=False)},
            "windows": self.windows,
            "reasons": self.reasons,
            "hindrances": self.hindrances,
            "costs": asdict(self.context.arming.calibrated.costs),
            "hazard": self.context.arming.calibrated.return_hazard,
            "arming_ns": self.context.arming.spent_ns,
            "overhead": self.context.budget.spent_in_all.get(self.name),
        }
        partial = Path(f"{PLAN['out']}.partial")
        partial.write_text(json.dumps(seen))
        partial.replace(PLAN["out"])


if __name__ == "__main__":
    sys.modules["ebpfprof.capture.collectors.tally"] = sys.modules[__name__]
    tally = CollectorSpec("tally", "tally:Tally", profiles=(PROFILES["alloc_objects"],))
    specs = [*(spec for spec in registry.by_priority() if spec.name == "cpu"), tally]
    registry.by_priority = lambda: specs
    main.main()
