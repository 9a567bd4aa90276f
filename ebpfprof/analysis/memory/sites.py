"""Finds the lines that allocated a growing holder's objects."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ebpfprof.analysis.heap.rules import Verdict
from ebpfprof.analysis.heap.sites import AllocationSite, sites_of
from ebpfprof.analysis.memory.growth import Growth
from ebpfprof.common.snapshots import Holder, Role
from ebpfprof.common.symbols import Symbol
from ebpfprof.recording.labels import Label, label_frames
from ebpfprof.recording.memory_facts import HolderSites
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import ROOTS

_DEEPEST = 512
_MOST_CALLERS = 64
_DOMINANT = 0.75
_MOST_CANDIDATES = 4
_FEWEST_SAMPLES = 2
_LARGE = 1 << 16


class Evidence(NamedTuple):
    site: AllocationSite
    path: str
    type: str | None
    samples: int
    weight: float
    stored: bool
    by_address: bool = False
    largest: int = 0


class Attribution(NamedTuple):
    shares: list[tuple[AllocationSite, float]]
    """Each proven site, with its share of the growth."""
    stored_in: tuple[Label, ...] = ()
    candidates: tuple[Label, ...] = ()


def evidence_of(
    recording: Recording, facts: Iterable[HolderSites], holders: Iterable[Holder]
) -> list[Evidence]:
    """From the probes' samples, and from what the runtime has noted itself."""
    found = []
    for fact in facts:
        native = sites_of(recording, fact.stacks)
        sites = [_managed_site(recording, stack) or native.get(stack) for stack in fact.stacks]
        found += [
            Evidence(
                site,
                row.path,
                row.type,
                row.samples,
                row.weight,
                row.stored,
                fact.by_address,
                row.largest,
            )
            for row in fact.sites
            if (site := sites[row.stack]) and site.caller.is_code
        ]
    return found + [
        Evidence(
            _site(list(map(_label, origin.frames))), h.path, origin.type, 1, origin.bytes, False
        )
        for h in holders
        for origin in h.origins
        if origin.frames
    ]


def is_within(path: str, holder: str) -> bool:
    return path.startswith(holder) and path[len(holder) : len(holder) + 1] in ("", ".", "[")


def attribute(
    growth: Growth, evidence: list[Evidence], probed: Mapping[Label, Verdict]
) -> Attribution:
    """`probed` has what the probes alone say of each line."""
    types = {each.name: each for each in growth.types}
    own = [
        each
        for each in evidence
        if is_within(each.path, growth.holder.path)
        and not any(is_within(each.path, other) for other in growth.apart)
        and (each.type in types or (each.type is None and each.site.method == ""))
    ]
    main = growth.type
    plumbing = {name for name, each in types.items() if each.role == Role.PLUMBING}
    plumbing -= {main.name} if main else set()
    stores = [each for each in own if each.stored]
    best = max(stores, key=lambda each: each.weight, default=None)
    stored_in = (best.site.caller, *best.site.above) if best else ()
    made = [each for each in own if not each.stored and each.type not in plumbing]
    if main and main.managed:
        made = [each for each in made if each.type in (None, main.name)]
        groups = [(made, main.bytes)]
    else:
        groups = [([e for e in made if e.type == t.name], t.bytes) for t in types.values()]
        groups = [(group, size) for group, size in groups if group]
    shares, examples = Counter[Label](), dict[Label, AllocationSite]()
    for group, size in groups:
        for caller, share in _proven(group, probed).items():
            shares[caller] += max(round(share * size), 1)
    for each in sorted(made, key=lambda each: each.weight):
        examples[each.site.caller] = each.site
    whole = shares.total()
    proven = [(examples[caller], size / whole) for caller, size in shares.most_common()]
    doubtful = () if proven else tuple(reversed(examples))[:_MOST_CANDIDATES]
    return Attribution(proven, stored_in, doubtful)


def _proven(evidence: list[Evidence], probed: Mapping[Label, Verdict]) -> dict[Label, float]:
    """Among one holder's objects, those of a cache that evicts lie beside those that leak."""
    weights: dict[Label, float] = {}
    for each in evidence:
        weights[each.site.caller] = weights.get(each.site.caller, 0) + max(each.weight, 1)
    if not (chosen := [caller for caller in weights if probed.get(caller) == Verdict.GROWING]):
        if len(weights) > 1:
            cleared = Verdict.CHURN, Verdict.PLATEAU
            weights = {c: weight for c, weight in weights.items() if probed.get(c) not in cleared}
        chosen = [c for c in weights if weights[c] >= _DOMINANT * sum(weights.values())]
        own = [each for each in evidence if each.site.caller in chosen]
        if all(each.by_address for each in own) and not _tells(own):
            return {}
    return {caller: weights[caller] / sum(map(weights.__getitem__, chosen)) for caller in chosen}


def _tells(found: list[Evidence]) -> bool:
    """One small block may have been freed unseen, and its address taken by a leak that is alike."""
    samples = sum(each.samples for each in found)
    return samples >= _FEWEST_SAMPLES or any(each.largest >= _LARGE for each in found)


def _managed_site(recording: Recording, stack: int) -> AllocationSite | None:
    """The innermost line in an interpreted language, if the stack has one."""
    tree, frames = recording.stacks, list[int]()
    while stack >= ROOTS and len(frames) < _DEEPEST:
        frames.append(int(tree.frame[stack]))
        stack = int(tree.parent[stack])
    if not frames:
        return None
    named = label_frames(recording, np.array(frames[::-1]), lines=True)
    labels = (named.labels[index] for index in named.indexes[::-1].tolist())
    lines = [label for label in labels if label.kind == ModuleKind.MANAGED and label.line]
    # A comprehension may have a frame of its own, which tells no more than its caller's.
    while (
        lines[1:] and lines[0].function.endswith(">") and lines[0].source[1:] == lines[1].source[1:]
    ):
        del lines[0]
    return _site(lines) if lines else None


def _label(symbol: Symbol) -> Label:
    return Label(symbol.function, file=symbol.file, line=symbol.line)


def _site(labels: list[Label]) -> AllocationSite:
    return AllocationSite("", labels[0], (), tuple(labels[1:_MOST_CALLERS]), labels[0].module)
