"""Garbage collection on Debian's own kernels: at functions, at USDT markers and in the BEAM."""

import shlex

import pytest

from tests import profiling
from tests.conftest import PROGRAMS
from tests.integration.gc import churn
from tests.integration.gc.observing import NO_BUDGET, Observed, ocaml
from tests.integration.runtimes.interpreters import python
from tests.vm import guest

RUN = f"ebpfprof run --no-web --hz 9 --heap off {' '.join(NO_BUDGET)} -o /tmp/{{0}} -- {{1}}"
ALLOCATORS = {"ocaml": "Gc_split.allocate", "cpython": "allocate", "erlang": "churn:allocate/2"}

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=guest.CHOSEN)
def visit(request, tmp_path_factory):
    programs, out = tmp_path_factory.mktemp("programs"), tmp_path_factory.mktemp("guest")
    commands = {
        "ocaml": [ocaml(programs, 4), 5],
        "cpython": [python(11), "-S", PROGRAMS / "gc_split.py", 3],
        "erlang": churn.erlang(programs, 25, "counted", "split", 100),
    }
    script = "\n".join(
        f"{RUN.format(name, shlex.join(map(str, command)))} >$OUT/{name}.own; cp /tmp/{name} $OUT"
        for name, command in commands.items()
    )
    result = guest.run(request.param, ["sh", "-ec", script], out=out, share=[programs], timeout=800)
    assert result.status == 0, result.stderr
    return out


@pytest.mark.parametrize("runtime", ALLOCATORS)
def test_counts_equal_the_runtimes_own(visit, runtime):
    observed = Observed(visit / runtime, (visit / f"{runtime}.own").read_text())
    # The BEAM keeps one count for both generations.
    counts = [sum(observed.counts)] if runtime == "erlang" else observed.counts
    assert counts == observed.own["counts"]
    # Under emulation the erl script takes longer than probes wait for the program behind it.
    assert observed.report["gc"][0]["coverage"] == 1 or runtime == "erlang"
    assert profiling.under(observed.folded(profile="gc_pause"), ALLOCATORS[runtime])
