"""The interpreters that the tests run on."""

import subprocess
import sysconfig
from pathlib import Path

from tests import needs

PYTHONS = {
    10: needs.TOOLS / "python310/bin/python3.10",
    11: Path("/usr/bin/python3.11"),
    12: needs.TOOLS / "python312/bin/python3.12",
    13: needs.TOOLS / "python313/bin/python3.13",
    14: needs.TOOLS / "python314/bin/python3.14",
}
RUBIES = {"3.1": Path("/usr/bin/ruby3.1"), "3.4": needs.TOOLS / "ruby34/bin/ruby"}
PERLS = {
    "5.32": needs.TOOLS / "perl532/bin/perl",
    "5.36": Path("/usr/bin/perl"),
    "5.44": needs.TOOLS / "perl544/bin/perl",
}
PY_SPY = Path(sysconfig.get_path("scripts")) / "py-spy"


def python(minor):
    return needs.file(PYTHONS[minor])


def ruby(version):
    return needs.file(RUBIES[version])


def perl(version):
    return needs.file(PERLS[version])


def stripped_python(minor, folder):
    """A copy without symbols, which the walk must not need and which take seconds to read."""
    (folder / "bin").mkdir()
    (folder / "lib").symlink_to(python(minor).parent.parent / "lib")
    subprocess.run(["strip", "-o", folder / "bin/python", python(minor)], check=True)
    return folder / "bin/python"
