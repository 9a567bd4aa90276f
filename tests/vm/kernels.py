"""Debian's kernels, unpacked for QEMU and never installed. Run this module to fetch the latest."""

import fcntl
import lzma
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.needs import TOOLS

METAPACKAGES = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}
MODULE_FOLDERS = [
    "drivers/virtio",
    "net/9p",
    "fs/9p",
    "fs/netfs",
    "fs/fscache",
    "fs/overlayfs",
    "fs/fuse",
]
KERNELS = TOOLS / "kernels"


def fetch(series):
    """Point KERNELS/series at the archive's latest kernel of that series."""
    KERNELS.mkdir(parents=True, exist_ok=True)
    depends = subprocess.check_output(["apt-cache", "depends", METAPACKAGES[series]], text=True)
    package = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    with open(KERNELS / f".{series}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with tempfile.TemporaryDirectory(dir=KERNELS) as name:
            scratch = Path(name)
            if not (KERNELS / package).exists():
                unpack(package, scratch).rename(KERNELS / package)
            (scratch / "link").symlink_to(package)
            (scratch / "link").replace(KERNELS / series)


def unpack(package, scratch):
    download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package]
    subprocess.run(download, cwd=scratch, check=True)
    wanted = re.compile(rf"/boot/vmlinuz|/kernel/({'|'.join(MODULE_FOLDERS)})/")
    subprocess.run(["dpkg-deb", "-x", next(scratch.glob("*.deb")), scratch / "files"], check=True)
    kernel = scratch / "kernel"
    kernel.mkdir()
    for path in filter(lambda path: wanted.search(str(path)), (scratch / "files").rglob("*")):
        if path.name.startswith("vmlinuz"):
            (kernel / "vmlinux").write_bytes(decompress_kernel(path.read_bytes()))
        elif path.suffix == ".xz":
            (kernel / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
        elif path.suffix == ".ko":
            path.rename(kernel / path.name)
    return kernel


def decompress_kernel(image):
    """The ELF file in a bzImage. Booting it directly saves seconds of emulated unpacking."""
    # The fields of the setup header are in Documentation/arch/x86/boot.rst.
    start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    payload = image[start : start + int.from_bytes(image[0x24C:0x250], "little") - 4]
    tool = "xz" if payload.startswith(b"\xfd7zXZ") else "zstd"
    return subprocess.check_output([tool, "-dc"], input=payload)


def load_order(kernel, names):
    """The files of these modules, each after those it depends on. Built-in ones have none."""
    order = []
    for name in names:
        path = kernel / f"{name}.ko"
        if path.exists():
            depends = re.search(rb"\0depends=([^\0]*)", path.read_bytes())[1].decode()
            order += [*load_order(kernel, depends.split(",")), path]
    return list(dict.fromkeys(order))


if __name__ == "__main__":
    for series in sys.argv[1:] or METAPACKAGES:
        fetch(series)
