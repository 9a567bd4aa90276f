"""Against a mock of Pyroscope's `/ingest` on loopback, with its default limits and its errors."""

import contextlib
import socket
from collections import Counter

import pytest

from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.store import Store
from ebpfprof.server import ingest, push, wall_clock
from ebpfprof.server.settings import PushSettings
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.formats.pprof_reading import labels_of, stacks_of
from tests.unit.system.host import wait_for
from tests.unit.system.mock_pyroscope import INVALID, UNAVAILABLE, pyroscope

EPOCH = 1_700_000_000
TOO_OLD = 422, INVALID + "is outside of ingestion window"
MINUTE = [Sample("main;work", 10, second + 0.5) for second in range(60)]


@pytest.fixture(autouse=True)
def without_pauses(monkeypatch):
    for name in ("IDLE_PAUSE_S", "CATCH_UP_PAUSE_S", "MAX_PAUSE_S"):
        monkeypatch.setattr(push, name, 0.005)
    monkeypatch.setattr(push, "STOP_WAIT_S", 60)


def push_run(path, url, since_s=0, until_s=None, tenant=None, wait=None):
    """Pushes as a run would that covers those seconds of the file."""
    told = []
    pusher = push.Pusher(PushSettings(url, tenant), path, told.append)
    with Recording.open(path) as recording:
        recording.duration_ns = round(until_s * SECOND) if until_s else recording.duration_ns
        settled = recording.duration_ns - 20 * SECOND
        pusher.start(round(since_s * SECOND), lambda: contextlib.nullcontext(recording))
        wait_for(wait or (lambda: pusher.sent_until_ns >= settled))
        pusher.stop()
    return +pusher.outcomes, told


def truth(samples):
    found = Counter()
    for sample in samples:
        found[sample.stack] += sample.weight
    return found


def seconds_of(profiles):
    return [(p.time_nanos / SECOND - EPOCH, p.duration_nanos / SECOND) for p in profiles]


def test_each_second_is_sent_once_in_spite_of_failures(tmp_path):
    failures = [UNAVAILABLE] * 20 + [(503, ""), (429, ""), (401, "no org id")]
    with pyroscope(*failures) as mock:
        url = mock.url.replace("//", "//me:p%40ss@") + "/prefix/"
        outcomes, told = push_run(synthetic.write(tmp_path / "r", MINUTE), url, tenant="shop")
    assert outcomes == {"sent": 6} and stacks_of(*mock.profiles) == truth(MINUTE)
    assert seconds_of(mock.profiles) == [(start, 10) for start in range(0, 60, 10)]
    assert f"status 422 ({' '.join(UNAVAILABLE[1].split())})" in told[0]
    assert "no org id" in told[3] and "works again" in told[4] and "p%40ss" not in str(told)
    path, query, headers = mock.requests[-1]
    assert (path, headers["Authorization"]) == ("/prefix/ingest", "Basic bWU6cEBzcw==")
    assert headers["X-Scope-OrgID"] == "shop"
    assert (query["name"], query["format"]) == ("ebpfprof{hostname=synthetic}", "pprof")
    assert (query["from"], query["until"]) == ("1700000050", "1700000060")
    profile = mock.profiles[-1]
    assert profile.string_table[profile.sample_type[0].type] == "cpu"


def test_an_invalid_profile_is_not_sent_again(tmp_path):
    with pyroscope(TOO_OLD, TOO_OLD) as mock:
        outcomes, told = push_run(synthetic.write(tmp_path / "r", MINUTE), mock.url)
    assert outcomes == {"refused": 2, "sent": 4} and len(mock.requests) == 6
    assert len(told) == 2 and "outside of ingestion window" in told[0]
    assert "X-Scope-OrgID" not in mock.requests[0][2]


@pytest.mark.parametrize(
    ("count", "padding", "most_samples"), [(20_000, 0, 16_000), (3000, 1000, 16_000), (900, 0, 200)]
)
def test_a_large_profile_is_split_by_time(tmp_path, count, padding, most_samples):
    names = [f"main;a{n % 150};{'b' * padding}{n if padding else n // 150}" for n in range(count)]
    samples = [Sample(name, 1 + n % 7, 10 * n / count) for n, name in enumerate(names)]
    with pyroscope(most_samples=most_samples) as mock:
        outcomes, told = push_run(synthetic.write(tmp_path / "r", samples, duration=30), mock.url)
    assert stacks_of(*mock.profiles) == truth(samples) and not told
    assert outcomes == {"sent": len({profile.time_nanos for profile in mock.profiles})}
    assert sum(profile.duration_nanos for profile in mock.profiles) == 10 * SECOND


def test_what_cannot_be_split_keeps_its_total_and_its_heaviest_stacks(tmp_path):
    samples = [Sample(f"main;f{n}", n + 1, 1.0) for n in range(400)]
    with pyroscope(most_samples=200) as mock:
        push_run(synthetic.write(tmp_path / "r", samples, duration=30), mock.url)
    sent = stacks_of(*mock.profiles)
    assert sent.total() == truth(samples).total() and sent.pop("[other]")
    assert len(sent) > 100 and sent == truth(samples[-len(sent) :])


def test_threads_and_pids_make_no_series(tmp_path):
    samples = [
        Sample("work", 1, pid=1 + n // 10, tid=n + 1, thread=f"pool-{n}") for n in range(500)
    ]
    samples += [Sample("work", 1, process=f"kworker/{n}:1", pid=900 + n) for n in range(8)]
    with pyroscope() as mock:
        push_run(synthetic.write(tmp_path / "r", samples, duration=30), mock.url)
    [profile] = mock.profiles
    assert [(labels_of(profile, sample), sample.value[0]) for sample in profile.sample] == [
        ({"process": "app"}, 500),
        ({"process": "kworker"}, 8),
    ]


def test_what_waits_at_the_end_of_a_run_is_sent_by_the_next(tmp_path):
    path = synthetic.write(tmp_path / "r", MINUTE)
    with pyroscope() as mock:
        push_run(path, mock.url, 0, 14.7)
        mock.up, asked = False, len(mock.requests)
        assert not push_run(path, mock.url, 14.8, 45, wait=lambda: len(mock.requests) > asked)[0]
        mock.up = True
        push_run(path, mock.url, 45)
        assert stacks_of(*mock.profiles) == truth(MINUTE)

        # The file that says how far they came does not hold for a new store.
        path.unlink()
        push_run(synthetic.write(path, MINUTE), mock.url)
        assert stacks_of(*mock.profiles) == truth(2 * MINUTE)


def test_what_is_too_old_for_pyroscope_is_counted_and_said(tmp_path):
    samples = [Sample("main", 1, second) for second in range(0, 3600, 100)]
    with pyroscope() as mock:
        outcomes, told = push_run(synthetic.write(tmp_path / "r", samples, duration=3600), mock.url)
    assert outcomes == {"dropped": 30, "sent": 33} and seconds_of(mock.profiles)[0] == (300, 10)
    assert len(told) == 1 and "dropped" in told[0]


def test_sums_by_the_minute_are_sent_whole_or_not_at_all(tmp_path):
    samples = [Sample(f"main;minute{second // 60}", 1, second) for second in range(400)]
    store = Store(path := tmp_path / "store", Retention(seconds_for=60), pytest.fail)
    store.make_room()
    for record in synthetic.records(samples, command="system"):
        store.write(record)
    store.close()
    with pyroscope() as mock:
        outcomes, _ = push_run(path, mock.url, since_s=20)
    assert outcomes["dropped"] == 4 and stacks_of(*mock.profiles) == truth(samples[60:])
    assert seconds_of(mock.profiles)[0] == (60, 60)


@pytest.mark.parametrize("finished", [False, True])
def test_times_follow_a_step_of_the_hosts_clock(tmp_path, monkeypatch, finished):
    """A daemon that is stopped has finished its store before it sends the rest."""
    earlier = wall_clock._BOOT_TIME_AT_START_NS - 7200 * SECOND
    monkeypatch.setattr(wall_clock, "_BOOT_TIME_AT_START_NS", earlier)
    with pyroscope() as mock:
        push_run(synthetic.write(tmp_path / "r", MINUTE, finished=finished), mock.url)
    assert seconds_of(mock.profiles)[0] == (7200, 10)


def test_a_target_that_hangs_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(ingest, "TIMEOUT_S", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent, contextlib.ExitStack() as held:
        url, tries = f"http://127.0.0.1:{silent.getsockname()[1]}", []

        def tried_twice():
            tries.append(held.enter_context(silent.accept()[0]))
            return len(tries) == 2

        outcomes, told = push_run(synthetic.write(tmp_path / "r", MINUTE), url, wait=tried_twice)
    assert not outcomes and len(told) == 1 and "timed out" in told[0]
