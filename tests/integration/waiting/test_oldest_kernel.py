"""Waits and locks on Linux 6.1."""

import json

import pytest

from tests import profiling
from tests.integration.waiting.scenes import built, near, weight
from tests.vm import guest

# Under emulation, CPU samples at the usual rate would leave nothing of the budget. At real-time
# priority, a contender leaves the CPU within pthread_mutex_lock only to wait in the futex.
SCRIPT = """
flags="--no-web --no-gc --heap off --off-cpu --locks --hz 9"
cp "$0" /tmp/waits
ebpfprof run $flags --max-overhead off -o /tmp/run -- \\
    chrt -f 1 /tmp/waits 3 contender contender </dev/null | tail -1 >$OUT/truth
mkfifo /tmp/go
/tmp/waits 1000 idle deadlocked deadlocked ping pong hammer variants <>/tmp/go >/dev/null &
target=$!
ebpfprof attach $target $flags --max-overhead 5 -o /tmp/attach 2>/tmp/banner &
until grep -q Profiling /tmp/banner; do kill -0 $!; sleep 1; done
echo >/tmp/go
sleep 40
kill -9 $!
sleep 2
kill $target
cp /tmp/run /tmp/attach* $OUT
"""


@pytest.mark.long
@pytest.mark.timeout(700)
def test_locks_sleeping_threads_and_kill_9_while_probes_cycle(build, tmp_path):
    program = built(build, "-static")
    command = ["sh", "-ec", SCRIPT, program]
    result = guest.run("6.1", command, out=tmp_path, timeout=600)
    assert result.status == 0, result.stderr
    truth, ran = json.loads((tmp_path / "truth").read_text()), profiling.Profile(tmp_path / "run")
    assert weight(ran.folded(profile="lock_held"), "update_account") == near(truth["lock_held"])
    # Emulated traps take milliseconds of CPU time, which is not waiting.
    waited = weight(ran.folded(profile="lock_wait"), "update_account")
    assert waited == near(truth["lock_off_cpu"])
    attached = profiling.Profile(tmp_path / "attach")
    assert attached.report["locks"]["coverage"] < 0.9
    assert attached.folded("--thread", "hammer", profile="lock_held")
    whole = attached.report["duration_s"] * 1e9
    assert weight(attached.folded(profile="offcpu"), "start_thread", "idle") > whole / 2
    assert weight(attached.folded(profile="lock_wait"), "start_thread", "deadlocked") > whole
