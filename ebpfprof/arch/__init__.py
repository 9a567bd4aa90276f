"""The host's processor. Each subpackage holds all that ebpfprof knows of one processor.

A subpackage is named after its processor. It defines `ABI`, which every process may
use, and in its module `code` the `MachineCode` that only the worker uses: see `machine_code.py`.
"""

import importlib
import os
import pkgutil

from ebpfprof.arch.abi import Abi

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
SUPPORTED = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
_HOST = os.uname().machine.replace("aarch64", "arm64")
HOST_IS_SUPPORTED = _HOST in SUPPORTED
NAME = _HOST if HOST_IS_SUPPORTED else "x86_64"
"""An unsupported host cannot record, but it still reads recordings."""
ABI: Abi = importlib.import_module(f"{__name__}.{NAME}").ABI
