"""Builds the Go programs of tests/programs/go, with Debian's Go and with a current one."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tests import needs
from tests.conftest import PROGRAMS

STRIPPED = ("-ldflags=-s -w",)
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def build_go(release, program, *flags):
    go = needs.tool("go") if release == "debian" else needs.file(needs.TOOLS / "go/bin/go")
    output = Path(tempfile.mkdtemp(dir=_FOLDER.name)) / program
    environment = os.environ | {
        "CC": needs.tool("gcc"),
        "CGO_ENABLED": "1",
        "GOFLAGS": "-buildvcs=false",
        "GOTOOLCHAIN": "local",
        "GOCACHE": os.environ.get("GOCACHE", str(Path.home() / ".cache/go-build")),
    }
    environment.pop("GOROOT", None)
    command = [go, "build", *flags, "-o", output, f"./{program}"]
    subprocess.run(command, cwd=PROGRAMS / "go", env=environment, check=True)
    return output
