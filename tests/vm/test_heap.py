"""The heap's probes on Debian's own kernels, in one boot each."""

import pytest

from ebpfprof.capture.settings import Settings
from ebpfprof.recording.reader import Recording
from tests import profiling
from tests.integration.heap import programs
from tests.vm import guest

# Emulation makes a hit some twenty times dearer, so windows see that much less of a leak.
# They need about 20 s for the five survivors of a verdict, and the probes 30 s to start.
# CPU samples at 99 Hz would leave them none of the budget.
LEAK_ONE_IN = 25
SCRIPT = """
echo | ebpfprof run --no-web --no-gc --hz 19 --heap exact -o /tmp/exact -- "$0" 30 every resize \
    >$OUT/ledger.txt
echo | "$1" 15 churn mid_lived cache leak >$OUT/rates.txt &
ebpfprof leaks $! -d 120 --hz 19 --no-web -o /tmp/leaks
kill $!
cp /tmp/exact /tmp/leaks $OUT
"""

pytestmark = [pytest.mark.long, pytest.mark.timeout(1000)]


@pytest.fixture(scope="module", params=guest.CHOSEN)
def out(request, build, tmp_path_factory):
    ledger = programs.built(build, "heap_ledger.c")
    service = programs.built(build, "heap_service.c", "glibc", f"-DLEAK_ONE_IN={LEAK_ONE_IN}")
    folder = tmp_path_factory.mktemp("guest")
    command = ["sh", "-ec", SCRIPT, ledger, service]
    # Emulated CPUs take turns of 100 ms, which no window could be shorter than.
    result = guest.run(request.param, command, out=folder, timeout=900, cpus=1)
    print(result.stdout)
    assert result.status == 0, result.stderr
    return folder


def test_exact_mode_equals_the_ledger(out):
    with open(out / "ledger.txt") as lines:
        assert lines.readline() == "ready\n"
        programs.assert_exact(profiling.Profile(out / "exact"), programs.parse_ledger(lines))


def test_windows_keep_to_the_plan_and_find_the_leak(out):
    """The service does nothing but allocate, so all of its armed time is overhead."""
    report = profiling.Profile(out / "leaks").report
    with Recording.open(out / "leaks") as recording:
        share = sum(span.armed_ns for span in recording.armed("heap")) / recording.duration_ns
    print(f"armed for {share:.1%} of the time; overhead {report['overhead']:.1%}")
    assert report["heap"]["mode"] == "windowed" and 0 < share < 2 * Settings().max_overhead
    assert report["overhead"] < 2 * Settings().max_overhead
    assert programs.growing(report) == {"leak"}
