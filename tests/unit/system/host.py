"""A cgroup of the test's own, the processes in it, and a daemon that profiles only those."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from ebpfprof.capture.process.cgroups import Cgroups
from tests import needs, profiling

MEMORY = "ebpfprof_profiler_memory_bytes"
CONTAINER = "c0ffee" * 10 + "beef"
PYTHON = """
import random, time
while True:
    sum(n * n for n in range(100_000))
    time.sleep(random.random() * {rest} / 500)
"""
PERL = "while (1) {{ $x += sqrt for 1..100000; select undef, undef, undef, rand {rest} / 500 }}"
SHELL = "while :; do for ((i = 0; i < 2000; i++)); do :; done; sleep {rest}e-3; done"


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def build_tenants(folder):
    """Two programs, whose hot functions are `plain_work` and `contained_work`."""
    for name in ("plain", "contained"):
        source = needs.REPOSITORY / "tests/programs/tenant.c"
        flags = ["-O2", "-fomit-frame-pointer", f"-DWORK={name}_work"]
        subprocess.run([needs.tool("gcc"), *flags, source, "-o", folder / name], check=True)
    return folder


class Cgroup:
    def __init__(self):
        needs.root()
        self.mount = Cgroups(None).folder or needs.lacking("a cgroup2 mount")
        self.path = self.mount / f"ebpfprof-test-{os.getpid()}-{os.urandom(3).hex()}"
        self.path.mkdir()
        self.children = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.path / "cgroup.kill").write_text("1")
        for child in self.children:
            child.kill()
            child.wait()
        wait_for(lambda: "populated 0" in (self.path / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self.path, topdown=False):
            os.rmdir(folder)

    def start(self, *command, under="", **how):
        (self.path / under).mkdir(parents=True, exist_ok=True)
        enter = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', self.path / under / "cgroup.procs"]
        self.children.append(subprocess.Popen([*enter, *map(str, command)], **how))
        return self.children[-1]

    def freeze(self, frozen):
        (self.path / "cgroup.freeze").write_text(str(int(frozen)))
        wait_for(lambda: f"frozen {frozen:d}" in (self.path / "cgroup.events").read_text())

    def cpu_ns(self):
        return int((self.path / "cpu.stat").read_text().split()[1]) * 1000

    def populate(self, tenants, rest_ms, count=200):
        """C, Python, Perl and shell; some idle; some with another file at one path, as in a
        container."""
        plain, contained = tenants / "plain", tenants / "contained"
        swap = f'mount --bind {contained} {plain} && exec {plain} "$@"'
        kinds = [
            *[("web.service", plain, 10, rest_ms)] * 3,
            *[(f"docker-{CONTAINER}.scope", "unshare", "-m", "sh", "-c", swap, "-", 10, rest_ms)]
            * 2,
            ("app.service", "/usr/bin/python3", "-S", "-c", PYTHON.format(rest=rest_ms)),
            ("app.service", needs.tool("perl"), "-e", PERL.format(rest=rest_ms)),
            ("jobs", needs.tool("bash"), "-c", SHELL.format(rest=rest_ms)),
            *[("idle", "sleep", "1d")] * 2,
        ]
        for index in range(count):
            under, *command = kinds[index % len(kinds)]
            self.start("nice", *command, under=under)
        starting = {"sh\n", "nice\n", "unshare\n"}
        wait_for(lambda: not starting & {proc(child.pid, "comm") for child in self.children})

    def run_short(self, tenants, scratch, count, first=0):
        """Processes of 2 ms, each under a name of its own."""
        program = shutil.copy(tenants / "plain", scratch / "short")
        for number in range(first, first + count):
            os.symlink(program, scratch / f"job{number}")
        loop = f"for ((n = {first}; n < {first + count}; n++)); do {scratch}/job$n 2 0; done"
        assert self.start("bash", "-c", loop, under="jobs").wait() == 0


def proc(pid, name):
    return Path(f"/proc/{pid}/{name}").read_text()


def has_real_time_thread(pid):
    for tid in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getscheduler(int(tid)) & ~os.SCHED_RESET_ON_FORK == os.SCHED_FIFO:
                return True
    return False


@contextlib.contextmanager
def daemon(path, cgroup, *flags):
    flags = ["--cgroup", cgroup.path, "--listen", "127.0.0.1:0", *flags]
    with profiling.attached(path, flags=flags, command="system") as profile:
        profile.url = url_in(profile.banner)
        yield profile


def scrapes_around_short_processes(url, cgroup, tenants, scratch):
    """The metrics before and after 10,000 short processes."""
    scrapes = []
    metrics(url)
    # What the first names and the first full scrape cost, once, shows only in the next reading.
    for first, count in (0, 2000), (2000, 0), (2000, 10_000):
        cgroup.run_short(tenants, scratch, count, first)
        time.sleep(17)  # memory is read every 15 s
        scrapes.append(metrics(url))
    return scrapes[1:]


def url_in(banner):
    return re.search(r"http://\S+/", banner)[0]


def ask(url, posted=None, **headers):
    body = posted and json.dumps(posted).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", **headers})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read()


def metrics(url):
    """Values by series, which is a name followed by its labels' values."""
    families = text_string_to_metric_families(ask(f"{url}metrics").decode())
    return {" ".join([s.name, *s.labels.values()]): s.value for f in families for s in f.samples}
