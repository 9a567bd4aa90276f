"""What a test needs from the machine. Without it the test is skipped, or fails when CI=true."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
TOOLS = Path(os.environ.get("EBPFPROF_TOOLS", "/opt/ebpfprof-test-tools"))
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


def lacking(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must not skip: this test needs {what}")
    pytest.skip(f"needs {what}")


def tool(name):
    """The path of a program."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or lacking(name)


def file(path):
    return Path(path) if Path(path).exists() else lacking(path)


def root():
    if os.geteuid() != 0:
        lacking("root")
