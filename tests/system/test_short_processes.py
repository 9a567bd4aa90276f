"""A stream of short processes leaves nothing behind in the daemon."""

import time

import pytest

from tests.system.host import daemon, metrics

MEMORY = "ebpfprof_profiler_memory_bytes"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_series_and_memory_stay_bounded(tmp_path, cgroup, tenants):
    scrapes = []
    with daemon(tmp_path / "out", cgroup) as profile:
        # What the first names and the first full scrape cost, once, shows only in the next reading.
        for first, count in (0, 2000), (2000, 0), (2000, 10_000):
            cgroup.run_short(tenants, tmp_path, count, first)
            time.sleep(17)  # memory is read every 15 s
            scrapes.append(metrics(profile.url))
    _, before, after = scrapes
    print(before[MEMORY], after[MEMORY])
    assert after["ebpfprof_samples_total"] > before["ebpfprof_samples_total"] + 200
    assert after.keys() == before.keys()
    assert after[MEMORY] < before[MEMORY] + 5e6
