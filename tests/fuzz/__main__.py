"""Fuzzes the parsers one after the other, guided by coverage. See docs/development.md."""

import argparse
import contextlib
import hashlib
import io
import multiprocessing
import os
import shutil
import sys
import time
import traceback
from pathlib import Path

import atheris
import msgspec

with (
    contextlib.redirect_stderr(io.StringIO()),  # a line for each module
    atheris.instrument_imports(include=["ebpfprof"], enable_loader_override=False),
):
    # Jobs import their parsers when they run, which is too late to be instrumented.
    from tests.fuzz.limits import Hang, attempt
    from tests.fuzz.targets import TARGETS

_TURN_SECONDS = 60


class Progress(msgspec.Struct):
    seconds: float = 0
    inputs: int = 0
    slowest: float = 0


class Campaign:
    """One parser's corpus, faults and progress, in a folder."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.corpus, self.faults = folder / "corpus", folder / "faults"
        self._progress = folder / "progress.json"

    def restart(self):
        """The corpus stays."""
        shutil.rmtree(self.faults, ignore_errors=True)
        self._progress.unlink(missing_ok=True)

    def sow(self):
        for folder in (self.corpus, self.faults):
            folder.mkdir(parents=True, exist_ok=True)
        for seed in TARGETS[self.name].seeds():
            (self.corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    @property
    def progress(self):
        text = self._progress.read_bytes() if self._progress.exists() else b"{}"
        return msgspec.json.decode(text, type=Progress)

    def take_turn(self, seconds):
        """In a child, because libFuzzer never returns."""
        child = multiprocessing.get_context("fork").Process(target=self._fuzz, args=(seconds,))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"{self.name}: the fuzzer died. See {self.folder}/log")

    def _fuzz(self, seconds):
        progress, began = self.progress, time.process_time()

        def try_input(data):
            start = time.process_time()
            try:
                attempt(TARGETS[self.name].parse, data)
            except (Exception, Hang) as fault:
                self._keep(data, fault)
            now = time.process_time()
            progress.inputs += 1
            progress.slowest = max(progress.slowest, now - start)
            if now - began >= seconds:
                progress.seconds += now - began
                self._progress.write_bytes(msgspec.json.encode(progress))
                os._exit(0)

        log = os.open(self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # libFuzzer's own limit is in wall time.
        flags = ["-timeout=86400", "-max_len=32768", f"-artifact_prefix={self.faults}/"]
        atheris.Setup([self.name, *flags, str(self.corpus)], try_input)
        atheris.Fuzz()

    def _keep(self, data, fault):
        """One input for each kind of fault and function."""
        frames = traceback.extract_tb(fault.__traceback__)
        ours = [frame for frame in frames if "ebpfprof/" in frame.filename] or frames
        path = self.faults / f"{type(fault).__name__}-{ours[-1].name}"
        path.write_bytes(data)
        path.with_suffix(".txt").write_text("".join(traceback.format_exception(fault)))

    def summary(self):
        seconds, inputs, slowest = msgspec.structs.astuple(self.progress)
        return (
            f"{self.name}: {seconds:.0f} s of CPU, {inputs} inputs, the slowest {slowest:.2f} s, "
            f"{len(list(self.faults.glob('*.txt')))} faults"
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PARSER", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time for each parser")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--resume", action="store_true", help="count the last run's time")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"no such parser: {', '.join(unknown)}")
    campaigns = [Campaign(name, options.folder / name) for name in options.names or TARGETS]
    for campaign in campaigns:
        if not options.resume:
            campaign.restart()
        campaign.sow()
    while True:
        campaign = min(campaigns, key=lambda each: each.progress.seconds)
        if (left := options.seconds - campaign.progress.seconds) <= 0:
            break
        campaign.take_turn(min(left, _TURN_SECONDS))
        print(campaign.summary(), flush=True)
    if faults := [path for campaign in campaigns for path in campaign.faults.glob("*.txt")]:
        sys.exit("\n".join(["Faults, each beside its input:", *map(str, faults)]))


if __name__ == "__main__":
    main()
