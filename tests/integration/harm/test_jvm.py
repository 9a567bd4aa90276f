"""The flags that `run` gives to every JVM change neither how it ends nor what it refuses."""

import re
import subprocess
from collections import defaultdict

import pytest

from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.harm import ROUNDS

CLASSES = 300
# The cache holds about two thirds of the classes. Each is compiled before its first call.
CHURNING = [
    "-XX:ReservedCodeCacheSize=4m",
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:CodeCacheSegmentSize=1024",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-Inline",
    "-Xcomp",
    "-XX:CompileCommand=quiet",
    "-XX:CompileCommand=compileonly,Even*::*",
    "-XX:CompileCommand=compileonly,Odd_*::*",
]


def alone(command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def classes_at_each_address(log):
    """By the JVM's own log of what it compiled."""
    classes = defaultdict(set)
    for address, name in re.findall(r"<nmethod .* address='(\w+)'.* method='(\w+) spin", log):
        classes[address].add(name)
    return classes.values()


@pytest.mark.parametrize("_", range(ROUNDS))
def test_a_jvm_that_reuses_its_code_cache_ends_as_alone_with_right_names(tmp_path, _):
    subprocess.run([needs.tool("javac"), "-d", tmp_path, PROGRAMS / "jit/Reuse.java"], check=True)
    log = tmp_path / "compiled.log"
    logging = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+LogCompilation", f"-XX:LogFile={log}"]
    command = [needs.tool("java"), *CHURNING, *logging, "-cp", tmp_path, "Reuse", str(CLASSES)]
    expected = alone(command)
    flags = ["--hz", "999", "--max-overhead", "50"]  # so that a slow host keeps that rate
    profile = profiling.run(tmp_path / "reuse", command, flags=flags)
    assert (expected.returncode, expected.stdout) == (0, f"ran {CLASSES} classes\n")
    assert profile.stdout == expected.stdout

    named = set()
    for thread, own in (("even", "Even"), ("odd", "Odd_")):
        for stack in profile.folded("--thread", thread):
            classes = set(re.findall(r";((?:Even|Odd_)\d+)\.", ";".join(stack)))
            assert len(classes) <= 1 and all(name.startswith(own) for name in classes), stack
            named |= {name for name in classes if f"{name}.spin" in stack}
    shared = set().union(*(c for c in classes_at_each_address(log.read_text()) if len(c) > 1))
    assert len(shared) > 10
    assert len(shared & named) > 0.7 * len(shared)


@pytest.mark.parametrize("flag", ["-XX:+UseSeriaGC", "-XX:+PrintInlining"], ids=["typo", "locked"])
def test_a_wrong_flag_of_the_user_is_refused_as_it_is_alone(tmp_path, flag):
    needs.root()
    command = [needs.tool("java"), flag, "-version"]
    expected = alone(command)
    result = profiling.ebpfprof(
        "run", "--no-web", "-o", tmp_path / "wrong", "--", *command, check=False
    )
    assert result.returncode == expected.returncode == 1
    assert expected.stderr in result.stderr
