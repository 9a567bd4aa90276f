"""What a pprof profile holds, for tests that stand in for its readers."""

import gzip
from collections import Counter

from ebpfprof.output.formats._pprof_pb2 import Profile


def parse_pprof(data):
    return Profile.FromString(gzip.decompress(data))


def labels_of(profile, sample):
    return {profile.string_table[each.key]: profile.string_table[each.str] for each in sample.label}


def stack_of(profile, sample):
    """Root first, as in folded stacks."""
    lines = [line for n in sample.location_id for line in profile.location[n - 1].line]
    names = [profile.function[line.function_id - 1].name for line in reversed(lines)]
    return ";".join(profile.string_table[name] for name in names)


def stacks_of(*profiles):
    stacks = Counter()
    for profile in profiles:
        for sample in profile.sample:
            stacks[stack_of(profile, sample)] += sample.value[0]
    return stacks
