import functools
import subprocess

from tests import needs


def make(target, prefix, *settings):
    command = [needs.tool("make"), "-C", needs.REPOSITORY, target, f"PREFIX={prefix}", *settings]
    subprocess.run(command, check=True, umask=0o077)


@functools.cache
def installed_prefix(scratch):
    """One installation for the whole test run, built as on a fresh Debian: without clang."""
    needs.root()
    prefix = scratch / "prefix"
    prefix.mkdir(exist_ok=True)
    make("install", prefix, "CLANG=none", "PYTHONPATH=")
    return prefix
