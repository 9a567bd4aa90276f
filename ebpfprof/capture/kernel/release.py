"""Which upstream kernel this is, and whether sampling is safe on it."""

import os
import re

Version = tuple[int, int, int]

_NUMBER = r"(\d+)\.(\d+)(?:\.(\d+))?"


def upstream_version(release: str, build: str, signature: str) -> Version:
    """From `uname -r`, `uname -v` and /proc/version_signature.

    Debian and Ubuntu keep `uname -r` at x.y.0. Debian names the upstream release in `uname -v`,
    and Ubuntu at the end of its signature.
    """
    matches = (
        re.search(rf"\bDebian {_NUMBER}", build)
        or re.search(rf"\s{_NUMBER}\s*$", signature)
        or re.match(_NUMBER, release)
    )
    major, minor, patch = matches.groups("0") if matches else ("0", "0", "0")
    return int(major), int(minor), int(patch)


def has_nofault_fix(version: Version) -> bool:
    """Whether it has commit d319f344561d, "mm: Fix copy_from_user_nofault()".

    Without it, hardened usercopy takes a lock while BPF reads user memory. A sample that
    interrupts the lock's holder then hangs the host. The 6.2 series ended before the fix.
    """
    return version >= (6, 3, 10) or (6, 1, 36) <= version < (6, 2, 0)


def hardens_usercopy(command_line: str, config: str) -> bool:
    """True unless the boot options or the kernel's configuration show otherwise."""
    choices = re.findall(r"(?:^|\s)hardened_usercopy=(\S+)", command_line)
    if choices and choices[-1] in ("off", "0", "n", "N"):
        return False
    return "# CONFIG_HARDENED_USERCOPY is not set" not in config


def read_setting(path: str) -> str:
    """The text of a file that not every kernel or container has, or nothing."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall()).strip()
    except OSError:
        return ""
