"""Ways to make the host unfit, for one child process. Each is a prefix for its command line."""

import sys

from tests import needs


def after(script):
    """Run a shell script first, in a mount namespace of its own."""
    needs.root()
    return [needs.tool("unshare"), "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


def without_btf():
    return after("mount -t tmpfs none /sys/kernel/btf")


def without_libbpf():
    return after("mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libbpf.so.1")


def without_capability(name):
    needs.root()
    return [needs.tool("setpriv"), f"--bounding-set=-{name}", f"--inh-caps=-{name}"]


def as_nobody():
    """Keeps the right to read any file, since the checkout may be root's alone."""
    needs.root()
    keep = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    return [needs.tool("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups", *keep]


_SECCOMP = """
import ctypes, os, struct, sys
# Load the call's number; if it is ours, fail with EPERM; else allow it.
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, int(sys.argv[1])), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


def without_system_call(number):
    """As a container's seccomp policy does."""
    needs.root()
    return [sys.executable, "-c", _SECCOMP, str(number)]
