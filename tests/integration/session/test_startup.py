"""A slow search for probe sites holds up the `Profiling` line, and nothing else."""

import contextlib
import select
import subprocess
import sys
import tempfile
from pathlib import Path

from ebpfprof.common.errors import UserError
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import needs, profiling
from tests.unit.system.host import wait_for

# The command, with a worker that finds no probe site until the file `{go}` appears.
SLOW_SEARCH = """
import os, time; os.environ["OPENBLAS_NUM_THREADS"] = "1"
from ebpfprof.cli.main import main
from ebpfprof.worker.jobs.sites import FindSites
def run(job, files, run=FindSites.run):
    while not os.path.exists("{go}"):
        time.sleep(0.05)
    return run(job, files)
FindSites.run, FindSites.cacheable = run, False
main()
"""


def complete_samples(path):
    with contextlib.suppress(UserError), Recording.open(path) as recording:
        return query.health(recording, Selection()).complete
    return 0


def test_samples_are_stored_while_probe_sites_are_sought(tmp_path):
    needs.root()
    path, pipes = tmp_path / "out", {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        tempfile.TemporaryDirectory() as folder,
        profiling.started([needs.tool("perl"), "-e", "1 while 1"]) as target,
    ):
        Path(folder).chmod(0o755)
        script = SLOW_SEARCH.format(go=f"{folder}/go")
        command = [sys.executable, "-c", script, "attach", target.pid, "--no-web", "-o", path]
        with profiling.started(command, env=profiling.ENVIRONMENT, **pipes) as running:
            wait_for(lambda: complete_samples(path) > 10)
            assert not select.select([running.stderr], [], [], 0)[0]
            Path(folder, "go").touch()
            assert running.stderr.readline().startswith("Profiling")
            running.terminate()
            running.communicate()
    with Recording.open(path) as recording:
        assert recording.armed("heap")


def test_the_recording_can_be_read_once_its_path_is_announced(tmp_path):
    with (
        profiling.started(["sleep", "60"]) as target,
        profiling.attached(tmp_path / "profile", target.pid) as profile,
        Recording.open(profile.path) as recording,
    ):
        assert "cpu" in recording.run.profiles
