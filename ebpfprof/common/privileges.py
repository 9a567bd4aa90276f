"""Giving up root, for good."""

import ctypes
import os
import pwd
import signal
from typing import NamedTuple

from ebpfprof.common.libc import checked, libc

# From linux/prctl.h and linux/capability.h.
_PR_SET_PDEATHSIG = 1
_PR_GET_PDEATHSIG = 2
_PR_SET_DUMPABLE = 4
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_OVERFLOW_ID = 65534


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    home: str


def sudo_caller() -> User | None:
    """The user who called sudo, unless that is root or we do not run as root."""
    try:
        uid, gid = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
    except (KeyError, ValueError):
        return None
    # An id of 2**32 - 1 tells setresuid to change nothing.
    if os.geteuid() != 0 or not (0 < uid < 2**32 - 1 and 0 <= gid < 2**32 - 1):
        return None
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return User(uid, gid, (gid,), str(uid), "/")
    groups = tuple(os.getgrouplist(entry.pw_name, gid))
    return User(uid, gid, groups, entry.pw_name, entry.pw_dir)


def nobody() -> User:
    try:
        entry = pwd.getpwnam("nobody")
    except KeyError:
        return User(_OVERFLOW_ID, _OVERFLOW_ID, (), "nobody", "/")
    return User(entry.pw_uid, entry.pw_gid, (), "nobody", "/")


def become(account: User | None) -> None:
    """Switch to `account`, or keep our uid if it is None, and lose every capability.

    Capabilities belong to a thread: call this before starting any. `die_with_parent` stays in
    force.
    """
    parent = os.getppid()
    death_signal = ctypes.c_int()
    _prctl(_PR_GET_PDEATHSIG, ctypes.addressof(death_signal))
    for capability in range(64):
        # This fails past the last capability, and without CAP_SETPCAP. Then no_new_privs alone
        # keeps an exec from granting any.
        libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
    if account is not None:
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    checked(libc.capset(header, (ctypes.c_uint32 * 6)()))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 0)
    if death_signal.value:
        die_with_parent(parent, death_signal.value)  # A change of uid has cleared it.


def die_with_parent(parent: int | None = None, death_signal: int = signal.SIGKILL) -> None:
    """Get a signal when the thread that started us ends, or now if `parent` has already gone."""
    expected = os.getppid() if parent is None else parent
    _prctl(_PR_SET_PDEATHSIG, death_signal)
    if os.getppid() != expected:
        os.kill(os.getpid(), death_signal)


def _prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))
