"""import-linter lets a job import a parser, but cannot see that it does so only inside `run`."""

import subprocess
import sys
import tomllib
from fnmatch import fnmatchcase

from tests.needs import REPOSITORY


def test_importing_all_of_the_root_process_loads_no_parser():
    script = """
import importlib, pkgutil, sys
from ebpfprof import capture
from ebpfprof.common.runtimes import all_parts
for module in pkgutil.walk_packages(capture.__path__, "ebpfprof.capture."):
    if not module.name.endswith((".calibration_target", ".janitor", "_child")):  # scripts
        importlib.import_module(module.name)
all_parts("driver"), all_parts("gc")
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    contracts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]
    (parsers,) = (c for c in contracts["contracts"] if c["name"].startswith("Parsers"))
    assert "ebpfprof.worker.jobs.sites" in loaded
    assert [m for m in loaded for p in parsers["forbidden_modules"] if fnmatchcase(m, p)] == []
