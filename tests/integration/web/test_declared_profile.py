"""The page learns of a collector's profile from its declaration alone."""

import subprocess
import sys

from playwright.sync_api import expect

from tests import needs
from tests.integration.web.browser import frame_at, visit
from tests.profiling import started
from tests.unit.test_collector_declarations import MADE_UP

SERVE = """
from pathlib import Path
from tests import synthetic
from tests.unit.server.client import serving
samples = [synthetic.Sample("main;save", 3_000_000, profile="written")]
with serving(synthetic.write(Path(sys.argv[1]), samples)) as listener:
    print(listener.url, flush=True)
    input()
"""


def test_a_made_up_profile_has_its_title_and_unit(page, tmp_path):
    command = [sys.executable, "-c", MADE_UP + SERVE, tmp_path / "disk.ebpfprof"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(command, cwd=needs.REPOSITORY, **pipes) as server:
        visit(page, f"{server.stdout.readline().strip()}#view=flame&profile=written")
        expect(page.locator("body")).to_contain_text("Written bytes")
        assert "total 3 MB" in " ".join(frame_at(page, 0.5, 1))
        page.goto("about:blank")
