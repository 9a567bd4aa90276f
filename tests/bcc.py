"""Runs bcc's tools, which compile against any recent kernel headers."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests import needs, profiling


@contextlib.contextmanager
def started(tool, *arguments):
    found = sorted(Path("/usr/src").glob("linux-headers-*-common"))
    common = found[-1] if found else needs.lacking("linux-headers-amd64")
    with tempfile.TemporaryDirectory() as source:
        # Debian splits the headers in two, and bcc wants one tree.
        for part in (common, common.with_name(common.name.replace("common", "amd64"))):
            subprocess.run(["cp", "-rsfn", *part.glob("[ai][rn]c*"), source], check=True)
        environment = os.environ | {"BCC_KERNEL_SOURCE": source, "PYTHONUNBUFFERED": "1"}
        command = [needs.tool(tool), *arguments]
        with profiling.started(command, stdout=subprocess.PIPE, env=environment) as process:
            yield process
