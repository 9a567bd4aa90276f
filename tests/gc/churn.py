"""Builds the programs in tests/programs/gc, and gives the commands that run them."""

import os
import subprocess

from tests import needs

SOURCES = needs.REPOSITORY / "tests/programs/gc"


def erlang(folder, release, function, *arguments):
    erl = needs.file("/usr/bin/erl" if release == 25 else needs.TOOLS / "erlang27/bin/erl")
    if not (folder / "churn.beam").exists():
        subprocess.run([needs.tool("erlc"), "-o", folder, SOURCES / "churn.erl"], check=True)
    return [erl, "-noshell", "-pa", folder, "-run", "churn", function, *map(str, arguments)]


def mono(folder, *arguments):
    program = folder / "Churn.exe"
    subprocess.run([needs.tool("mcs"), f"-out:{program}", SOURCES / "Churn.cs"], check=True)
    return [needs.tool("mono"), program, *arguments]


def go(folder, version, *arguments, stripped=True):
    compiler = needs.file("/usr/bin/go" if version == "1.19" else needs.TOOLS / "go/bin/go")
    program = folder / "churn"
    flags = ["-ldflags=-s -w"] if stripped else []
    command = [compiler, "build", *flags, "-o", program, SOURCES / "churn.go"]
    subprocess.run(command, check=True, env=os.environ | {"CGO_ENABLED": "0"})
    return [program, *arguments]


def java(folder, flags, *arguments):
    if not (folder / "Churn.class").exists():
        subprocess.run([needs.tool("javac"), "-d", folder, SOURCES / "Churn.java"], check=True)
    return [needs.tool("java"), *flags, "-cp", folder, "Churn", *arguments]


def node(flags, *arguments):
    return [needs.tool("node"), "--expose-gc", *flags, SOURCES / "churn.cjs", *arguments]


def assert_not_observed(profile, remedy):
    assert profile.report["gc"] == profile.report["managed_heaps"] == []
    (runtime,) = profile.report["runtimes"]
    assert not runtime["observed"]
    assert "not observed" in runtime["reason"] and remedy in runtime["reason"]
