"""Checks that some code leaves this process's file descriptors as they were."""

import contextlib
import gc
import os


@contextlib.contextmanager
def unchanged():
    gc.collect()  # Or what earlier tests left to the collector could be closed meanwhile.
    before = os.listdir("/proc/self/fd")
    yield
    assert os.listdir("/proc/self/fd") == before
