"""A script: the idle child that kept events are attached to. It outlives a killed profiler.

Its stdin ends with the profiler. It then removes the definitions of the group `argv[2]` from the
tracefs at descriptor `argv[1]`, since each holds a file and so keeps a file system busy.
"""

import os
import sys
import time

_PATIENCE_SECONDS = 120


def main(tracefs: int, group: str) -> None:
    os.read(0, 1)
    events = os.open("uprobe_events", os.O_WRONLY | os.O_APPEND, dir_fd=tracefs)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    # The kernel refuses until it has closed the last of the profiler's events.
    while time.monotonic() < deadline:
        try:
            os.write(events, f"-:{group}/\n".encode())
        except FileNotFoundError:
            return
        except OSError:
            time.sleep(0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
