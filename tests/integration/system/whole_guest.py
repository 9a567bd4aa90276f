"""Profiles a whole guest through kill -9 and switches. Never run it on a shared host."""

import subprocess
import sys
import time

from tests import profiling
from tests.unit.system.host import Cgroup, ask, url_in


def until(wanted, url):
    deadline = time.monotonic() + 200
    while wanted not in (found := ask(url)):
        assert time.monotonic() < deadline, found[:4000]
        time.sleep(2)
    print("saw", wanted, flush=True)


def main(tenant):
    command = [*profiling.EBPFPROF, "system", "-o", "/tmp/out", "--max-overhead", "off"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    # Taking network namespaces down keeps kernel threads busy.
    load = "while :; do unshare -n sleep 1; done"
    with Cgroup() as cgroup:
        target = cgroup.start(tenant, 20, 100)
        with profiling.started([*command, "--cgroup", cgroup.path], **pipes) as daemon:
            print(banner := daemon.stderr.readline(), flush=True)
            url = url_in(banner)
            until(b"plain_work", f"{url}export/folded?pid={target.pid}")
            for on in (True, False, True):
                ask(f"{url}api/switch", {"pid": target.pid, "collector": "heap", "on": on})
                until(b"plain_work", f"{url}export/folded?profile=alloc_space")
        with (
            profiling.started([*command, "--no-gc", "--hz", "99"], **pipes) as daemon,
            profiling.started(["sh", "-c", load]),
        ):
            url = url_in(daemon.stderr.readline())
            until(b"\nkworker/", f"{url}export/folded")
            until(b"plain_work", f"{url}export/folded?profile=alloc_space")
        assert target.poll() is None
    print("passed")


if __name__ == "__main__":
    main(sys.argv[1])
