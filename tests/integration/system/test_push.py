"""Against a mock of Pyroscope's `/ingest` on loopback, with its default limits and its errors."""

from tests.unit.formats.pprof_reading import stacks_of
from tests.unit.system.host import daemon, metrics
from tests.unit.system.mock_pyroscope import pyroscope


def test_the_daemon_pushes_what_it_stores_even_after_a_restart(tmp_path, cgroup, tenants):
    with pyroscope() as mock:
        flags = ["--push", mock.url, "--push-tenant", "shop", "--hz", "99", "--no-gc"]
        for mock.up in (False, True):
            with daemon(tmp_path / "out", cgroup, *flags) as profile:
                cgroup.start(tenants / "plain", 500, 0, under="web.service").wait()
                assert "ebpfprof_push_backlog_seconds" in metrics(profile.url)
    assert stacks_of(*mock.profiles).total() == profile.stacks.total() > 0
    assert {"plain_work", "web.service"} <= {s for p in mock.profiles for s in p.string_table}
    assert {headers["X-Scope-OrgID"] for *_, headers in mock.requests} == {"shop"}
