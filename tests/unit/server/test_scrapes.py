"""`/debug/pprof`, as Parca and Alloy read it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from ebpfprof.recording import model
from ebpfprof.recording.model import Unmeasured
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Frame, Sample
from tests.unit.formats.pprof_reading import labels_of, parse_pprof, stack_of, stacks_of
from tests.unit.server.client import ask, serving

EPOCH = 1_700_000_000 * SECOND
ALLOY = {"User-Agent": "Alloy/v1.11.0 (linux; binary)"}
SUMS = {"allocs": "alloc_space", "block": "offcpu", "mutex": "lock_wait"}


class AlloysDifferences:
    """It subtracts only Go's types, and knows a sample by its addresses and labels."""

    TYPES = (("alloc_space", "bytes"), ("delay", "nanoseconds"))

    def __init__(self):
        self.before, self.forwarded = Counter(), Counter()

    def take(self, profile):
        kind = profile.sample_type[0]
        cumulative = (
            profile.string_table[kind.type],
            profile.string_table[kind.unit],
        ) in self.TYPES
        now, stacks = Counter(), {}
        for sample in profile.sample:
            addresses = [profile.location[n - 1].address for n in sample.location_id]
            key = (*addresses, *sorted(labels_of(profile, sample).items()))
            now[key] += sample.value[0]
            stacks.setdefault(key, stack_of(profile, sample))
        for key, value in now.items():
            self.forwarded[stacks[key]] += value - self.before[key] * cumulative
            self.before[key] = value


def scrape(listener, path, headers=None):
    reply = ask(listener, f"/debug/pprof/{path}", headers)
    assert reply.status == 200, reply.text
    return parse_pprof(reply.body)


@pytest.mark.parametrize("path", SUMS)
def test_alloy_counts_everything_once(tmp_path, path):
    same_address = [[Frame(name, name, address=0x1000)] for name in ("one", "other")]
    stacks = [*same_address, Unmeasured.LOST, Unmeasured.SKIPPED]
    samples = [
        Sample(stack, weight, second, profile=SUMS[path])
        for second in range(0, 90, 15)
        for weight, stack in enumerate(stacks, 1)
    ]
    alloy, writer = AlloysDifferences(), Writer(tmp_path / "live")
    with serving(tmp_path / "live") as listener:
        for record in synthetic.records(samples, duration=100, finished=False):
            writer.write(record)
            if isinstance(record, model.Progress):
                alloy.take(scrape(listener, path, ALLOY))
                name = f"renamed at {record.time_ns}"
                writer.write(model.Thread(1, 1, 100, name))
                writer.write(replace(model.Process(1, 100, name, 0), labels={"unit": name}))
    writer.close()
    assert alloy.forwarded == {"one": 6, "other": 12, "[lost]": 18, "[skipped]": 24}


@pytest.mark.parametrize("path", [*SUMS, "heap"])
def test_a_profile_since_the_start_has_the_time_at_which_it_was_taken(tmp_path, path):
    samples = [Sample("main", 5, profile=name) for name in (*SUMS.values(), "inuse_space")]
    recording = synthetic.write(tmp_path / "r", samples, duration=86400, finished=False)
    with serving(recording) as listener:
        profile, for_alloy = scrape(listener, path), scrape(listener, path, ALLOY)
    # With a duration, Parca would add it to the one before.
    assert (profile.time_nanos, profile.duration_nanos) == (EPOCH + 86400 * SECOND, 0)
    assert 0 <= profile.time_nanos - for_alloy.time_nanos <= 10 * SECOND
    assert stacks_of(profile) == stacks_of(for_alloy) == {"main": 5}


def test_alloy_gets_no_more_series_and_samples_than_pyroscope_takes(tmp_path):
    samples = [Sample(f"a{n % 150};b{n // 150}", 1, tid=1 + n % 99) for n in range(17_000)]
    with serving(synthetic.write(tmp_path / "r", samples)) as listener:
        whole, profile = scrape(listener, "profile"), scrape(listener, "profile", ALLOY)
    assert len(whole.sample) == 17_000 and "tid" in labels_of(whole, whole.sample[0])
    assert 15_000 < len(profile.sample) <= 16_000 and stacks_of(profile).total() == 17_000
    assert all(labels_of(profile, sample) == {"process": "app"} for sample in profile.sample)
