"""Builds the programs in tests/programs/gc, and gives the commands that run them."""

import os
import subprocess

from tests import needs
from tests.conftest import PROGRAMS

SOURCES = PROGRAMS / "gc"


def erlang(folder, release, function, *arguments, source=SOURCES / "churn.erl"):
    erl = needs.file("/usr/bin/erl" if release == 25 else needs.TOOLS / "erlang27/bin/erl")
    if not (folder / f"{source.stem}.beam").exists():
        subprocess.run([needs.tool("erlc"), "-o", folder, source], check=True)
    return [erl, "-noshell", "-pa", folder, "-run", source.stem, function, *map(str, arguments)]


def mono(folder, *arguments, source=SOURCES / "Churn.cs"):
    program = folder / f"{source.stem}.exe"
    subprocess.run([needs.tool("mcs"), f"-out:{program}", source], check=True)
    return [needs.tool("mono"), program, *arguments]


def go(folder, version, *arguments, stripped=True, source=SOURCES / "churn.go"):
    compiler = needs.file("/usr/bin/go" if version == "1.19" else needs.TOOLS / "go/bin/go")
    program = folder / source.stem
    flags = ["-ldflags=-s -w"] if stripped else []
    command = [compiler, "build", *flags, "-o", program, source]
    subprocess.run(command, check=True, env=os.environ | {"CGO_ENABLED": "0"})
    return [program, *arguments]


def java(folder, flags, *arguments, source=SOURCES / "Churn.java"):
    if not (folder / f"{source.stem}.class").exists():
        subprocess.run([needs.tool("javac"), "-d", folder, source], check=True)
    return [needs.tool("java"), *flags, "-cp", folder, source.stem, *arguments]


def node(flags, *arguments, source=SOURCES / "churn.cjs"):
    return [needs.tool("node"), "--expose-gc", *flags, source, *arguments]


def assert_not_observed(profile, remedy):
    assert profile.report["gc"] == profile.report["managed_heaps"] == []
    (runtime,) = profile.report["runtimes"]
    assert not runtime["observed"]
    assert "not observed" in runtime["reason"] and remedy in runtime["reason"]
