"""Runs the shipped unit under a guest's systemd. Never run it on a shared host."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests import needs
from tests.unit.system.host import ask, has_real_time_thread

URL = "http://127.0.0.1:7878/"
UNITS = Path("/run/systemd/system")
OUT = Path(os.environ["OUT"])
JOURNAL = ["journalctl", "--no-pager", "--output=cat", "--unit=ebpfprof"]
RULE = '\n[[process]]\nunit = "shop.service"\nheap = true\n'


def systemctl(*words):
    return subprocess.check_output(["systemctl", *words], text=True).strip()


def status(name):
    return systemctl("show", "--value", "-p", name, "ebpfprof")


def until(condition, what):
    """The guest's own time limit ends a wait that is in vain."""
    print("waiting for", what, flush=True)
    while not condition():
        time.sleep(5)


def served(path):
    try:
        return ask(URL + path).decode()
    except OSError:
        return ""


def until_sampled(frames, selection="profile=cpu"):
    until(lambda: frames in served(f"export/folded?{selection}"), f"{frames} in {selection}")


def install():
    UNITS.mkdir(parents=True, exist_ok=True)
    shutil.copy(needs.REPOSITORY / "deploy/ebpfprof.service", UNITS)
    for folder in ("bin", "etc"):
        Path("/usr/local", folder).mkdir(exist_ok=True)
    command = Path("/usr/local/bin/ebpfprof")
    command.unlink(missing_ok=True)
    command.symlink_to(Path(sys.executable).with_name("ebpfprof"))
    config = (needs.REPOSITORY / "deploy/ebpfprof.toml").read_text()
    # Under emulation, no probe would fit in the budget.
    config = config.replace("max_overhead = 3", 'max_overhead = "off"')
    Path("/usr/local/etc/ebpfprof.toml").write_text(config + RULE)


def start_service(name, command, *settings):
    lines = ["[Service]", "User=nobody", "Nice=10", f"ExecStart={command}", *settings]
    (UNITS / f"{name}.service").write_text("\n".join(lines))
    systemctl("start", name)


def main(programs):
    install()
    shutil.copytree(programs, "/run/shop")
    for path in ("/run/shop", shared_tmp := OUT / "tmp"):
        Path(path).mkdir(exist_ok=True)
        Path(path).chmod(0o1777)
    OUT.chmod(0o755)
    subprocess.Popen([*JOURNAL, "--follow"], stdout=sys.stderr)
    systemctl("start", "ebpfprof")

    # The program is stripped, so only its debug file has these names.
    start_service("shop", "/run/shop/stripped 20 100")
    until_sampled("main;plain_work")
    until_sampled("main;plain_work", "profile=alloc_space")
    until_sampled("do_syscall_64_[k]")
    collector = int(status("MainPID"))
    until(lambda: has_real_time_thread(collector), "a real-time thread")
    systemctl("stop", "shop")

    # This one has ended before the collector hears of it.
    short = shutil.copy("/run/shop/contained", "/tmp")
    os.kill(collector, signal.SIGSTOP)
    subprocess.run([short, "500", "0"], check=True)
    os.kill(collector, signal.SIGCONT)
    until_sampled("main;contained_work")

    for name, setting in ("private", "PrivateTmp=yes"), ("remote", f"BindPaths={shared_tmp}:/tmp"):
        # Mono finishes its map as it exits, and its /tmp has to outlast that.
        mono = f"{needs.tool('mono')} --jitmap /run/shop/Split.exe 15"
        start_service(name, mono, setting, "RemainAfterExit=yes")
        pid = systemctl("show", "--value", "-p", "ExecMainPID", name)
        until_sampled("Split.Work", f"pid={pid}")
        systemctl("stop", name)

    os.kill(collector, signal.SIGKILL)
    until(lambda: status("NRestarts") == "1" and served("metrics"), "a restart")
    until_sampled("main;contained_work")
    systemctl("stop", "ebpfprof")
    found = {"stopped": status("Result"), "tables": len(os.listdir("/var/cache/ebpfprof"))}
    shutil.copy("/var/lib/ebpfprof/system.ebpfprof", OUT)

    (UNITS / "ebpfprof.service.d").mkdir()
    hardening = "[Service]\nRestrictSUIDSGID=yes\nRestart=no\n"
    (UNITS / "ebpfprof.service.d/hardening.conf").write_text(hardening)
    systemctl("daemon-reload")
    systemctl("start", "ebpfprof")
    until(lambda: status("ActiveState") == "failed", "a refusal")
    until(lambda: b"RestrictSUIDSGID" in subprocess.check_output(JOURNAL), "its remedy")
    found["journal"] = subprocess.check_output(JOURNAL, text=True)
    (OUT / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
