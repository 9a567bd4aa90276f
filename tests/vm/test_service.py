"""The shipped unit, under real systemd."""

import json
import subprocess

import pytest

from ebpfprof.recording.reader import Recording
from tests import needs
from tests.conftest import PROGRAMS
from tests.unit.system.host import build_tenants
from tests.vm import guest

pytestmark = [pytest.mark.long, pytest.mark.timeout(1600)]


@pytest.mark.parametrize("series", guest.CHOSEN)
def test_the_unit_allows_all_that_the_daemon_does(tmp_path, series):
    needs.root()
    programs, out = tmp_path / "programs", tmp_path / "out"
    programs.mkdir()
    out.mkdir()
    build_tenants(programs)
    split = [needs.tool("mcs"), "-out:Split.exe", PROGRAMS / "jit/Split.cs"]
    subprocess.run(split, cwd=programs, check=True)
    for flags in (
        ["--only-keep-debug", "plain", "stripped.debug"],
        ["--strip-all", "--add-gnu-debuglink=stripped.debug", "plain", "stripped"],
    ):
        subprocess.run([needs.tool("objcopy"), *flags], cwd=programs, check=True)

    command = ["python", "-m", "tests.integration.system.service_guest", programs]
    result = guest.run(series, command, out=out, timeout=1500, systemd=True)
    assert result.status == 0, result.stdout + result.stderr
    found = json.loads((out / "found.json").read_text())
    assert "Traceback" not in found["journal"] and found["journal"].count("openat2 is refused") == 1
    assert found["stopped"] == "success" and found["tables"] > 0
    with Recording.open(out / "system.ebpfprof") as recording:
        units = {p.name: p.labels.get("unit") for p in recording.processes.values()}
        assert recording.finished and recording.resumed.time_ns
    assert units["stripped"] == "shop.service"
