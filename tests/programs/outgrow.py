"""Joins the cgroup whose list of processes is given, and grows until it is killed."""

import os
import random
import sys
import time
from pathlib import Path


def export_report():
    rows = []
    while True:
        rows.append(random.randbytes(100_000))
        time.sleep(0.002)


sys.stdin.readline()
Path(sys.argv[1]).write_text(str(os.getpid()))
export_report()
