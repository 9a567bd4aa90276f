"""A stream of short processes leaves nothing behind in the daemon."""

import pytest

from tests.unit.system.host import MEMORY, daemon, scrapes_around_short_processes


@pytest.mark.long
@pytest.mark.timeout(900)
def test_series_and_memory_stay_bounded(tmp_path, cgroup, tenants):
    with daemon(tmp_path / "out", cgroup) as profile:
        before, after = scrapes_around_short_processes(profile.url, cgroup, tenants, tmp_path)

    print(before[MEMORY], after[MEMORY])
    assert after["ebpfprof_samples_total"] > before["ebpfprof_samples_total"] + 200
    assert after.keys() == before.keys()
    assert after[MEMORY] < before[MEMORY] + 5e6
