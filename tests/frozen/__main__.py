"""Freezes a program's stacks. As root: python -m tests.frozen NAME PROGRAM [SCRIPT]"""

import argparse
import os
import tempfile
from pathlib import Path

from tests.frozen.case import CASES, SUFFIX, save
from tests.frozen.freeze import freeze

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", help="of the case, such as cpython-3.14")
parser.add_argument("program", type=Path, help="an interpreter, or a compiled scene")
parser.add_argument("script", type=Path, nargs="?", help="a file of tests/frozen/scenes")
arguments = parser.parse_args()

path = CASES / f"{arguments.name}{SUFFIX}"
with tempfile.TemporaryDirectory() as folder:
    os.environ["EBPFPROF_CACHE_DIR"] = folder
    save(freeze(arguments.program.absolute(), arguments.script, Path(folder)), path)
print(f"{path.name}: {path.stat().st_size:,} bytes")
