"""Real programs of each compiled runtime, under `run`, attached to, and in a container."""

import os
import re
import subprocess

import pytest

from ebpfprof.capture.process import procfs
from ebpfprof.runtimes.node import FLAGS as NODE_FLAGS
from tests import needs, profiling
from tests.bookshop import wait_for_cpu
from tests.conftest import PROGRAMS
from tests.integration.runtimes.go_programs import STRIPPED, build_go
from tests.unit.worker.naming import run

SOURCES = PROGRAMS / "jit"
HZ = 4999
FAST = [*profiling.CPU_ONLY, "--hz", str(HZ)]


def go(release):
    def prepare(_):
        command = [build_go(release, "tour", *STRIPPED), "split"]
        return command, "main.main", "main.heavy", "main.light", "main.work"

    return prepare


def erlang(prefix):
    def prepare(folder):
        erl = needs.file(prefix / "bin/erl") if prefix else needs.tool("erl")
        subprocess.run([f"{erl}c", "-o", folder, SOURCES / "split.erl"], check=True)
        command = [erl, "-noshell", "-pa", folder, "-run", "split", "main"]
        return command, "split:repeat/1", "split:heavy/0", "split:light/0", "split:work/2"

    return prepare


def mono(folder):
    run("mcs", f"-out:{folder}/Split.exe", SOURCES / "Split.cs")
    command = [needs.tool("mono"), folder / "Split.exe"]
    return command, "Split.Main", "Split.Heavy", "Split.Light", "Split.Work"


def node(_):
    command = [needs.tool("node"), "--no-turbo-inlining", SOURCES / "split.js"]
    return command, "main", "heavy", "light", "work"


def hotspot(folder):
    run("javac", "-d", folder, SOURCES / "Split.java")
    # Methods have no names while they are interpreted.
    flags = ["-Xcomp", "-XX:CompileCommand=compileonly,Split::*", "-XX:-Inline"]
    command = [needs.tool("java"), *flags, "-cp", folder, "Split"]
    return command, "JavaMain", "Split.heavy", "Split.light", "Split.work"


@pytest.mark.parametrize(
    ("runtime", "prepare"),
    [
        pytest.param("go", go("debian"), id="go-debian"),
        pytest.param("go", go("current"), id="go-current", marks=pytest.mark.long),
        pytest.param("erlang", erlang(None), id="erlang-debian"),
        pytest.param(
            "erlang", erlang(needs.TOOLS / "erlang27"), id="erlang-27", marks=pytest.mark.long
        ),
        pytest.param("mono", mono, id="mono"),
        pytest.param("node", node, id="node"),
        pytest.param("hotspot", hotspot, id="hotspot"),
    ],
)
def test_two_callers_share_one_function_75_to_25(runtime, prepare, tmp_path):
    command, main, heavy, light, work = prepare(tmp_path)
    folder = tmp_path / "empty"
    folder.mkdir()
    profile = profiling.run(tmp_path / "split.ebpfprof", [*command, "3"], FAST, cwd=folder)
    total = profile.under(work).total()
    shares = [profile.under(main, caller, work).total() / total for caller in (heavy, light)]
    print(f"{total * HZ / 1e9:.0f} samples: {shares}, {profile.complete:.1%} complete")
    assert total * HZ / 1e9 >= 10_000
    assert shares == pytest.approx([0.75, 0.25], abs=0.03)
    assert profile.under("[truncated]", work).total() < 0.02 * total
    if runtime == "erlang":
        # While the VM boots, behind its script, its table is not loaded yet.
        cpu = profile.report["cpu"]
        assert cpu["complete"] + cpu["truncated"].get("table_not_ready", 0) > 0.995 * cpu["samples"]
        assert not profile.under("[truncated]", "global::process_main", "erts_schedule")
    found = [entry for entry in profile.report["runtimes"] if entry["runtime"] == runtime]
    assert re.fullmatch(r"\d+(\.\d+)*", found[0]["version"])
    assert not any("perf map" in (entry["reason"] or "") for entry in found)
    assert not list(folder.iterdir())


def test_a_container_s_map_is_read_from_its_own_tmp_under_its_own_pid(tmp_path):
    """It grows while we watch, and is gone with the container."""
    (program, flag, source), *_ = node(tmp_path)
    wait = "console.log(); require('fs').readFileSync(0);"
    script = ["sh", "-c", 'mount -t tmpfs none /tmp && exec "$@"', "sh"]
    container = [needs.tool("unshare"), "--mount", "--pid", "--kill-child", *script]
    flags = [flag, *NODE_FLAGS]
    command = [*container, program, *flags, "-e", wait + source.read_text(), "split.js", 1]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outside:
        outside.stdout.readline()
        pid = int(procfs.read(outside.pid, f"task/{outside.pid}/children"))
        with profiling.attached(tmp_path / "boxed", pid, flags=[*FAST, "--no-web"]) as profile:
            outside.communicate("")
            profile.process.wait()
    assert profile.share("main", "heavy", "work") > 0.3


@pytest.mark.parametrize("flags", [[], ["--perf-basic-prof-only-functions"]], ids=["bare", "flag"])
def test_attaching_finds_the_map_or_names_the_flag(flags, tmp_path):
    script = "function spin() { for (let i = 0; i < 1e6; i++); } console.log(); for (;;) spin();"
    command = [needs.tool("node"), "--no-turbo-inlining", *flags, "-e", script]
    with profiling.started(command, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        path = tmp_path / "attached.ebpfprof"
        profiling.ebpfprof("attach", "--no-web", "-o", path, *FAST, "--duration", "1", target.pid)
    profile = profiling.Profile(path)
    reason = profile.report["runtimes"][0]["reason"] or ""
    if flags:
        os.unlink(f"/tmp/perf-{target.pid}.map")
        assert profile.share("spin") > 0.5 and "perf map" not in reason
    else:
        assert not profile.under("spin") and "--perf-basic-prof" in reason
        assert profile.share("[JIT code]") > 0.5


def test_a_run_that_ends_before_its_first_tick_names_the_flag_too(tmp_path):
    with profiling.started([needs.tool("node"), "-e", "for (;;);"]) as target:
        wait_for_cpu(target.pid, 0.3)
        with profiling.attached(
            tmp_path / "brief", target.pid, flags=[*FAST, "--no-web"]
        ) as profile:
            wait_for_cpu(target.pid, 0.1)
    assert "--perf-basic-prof" in profile.report["runtimes"][0]["reason"]


def test_a_running_jvm_has_names_without_a_map(tmp_path):
    (java, *rest), *_ = hotspot(tmp_path)
    command = [java, "-XX:+PreserveFramePointer", *rest, "60"]
    with profiling.started(command) as target:
        wait_for_cpu(target.pid, 0.5)
        flags = [*FAST, "--no-web"]
        with profiling.attached(tmp_path / "attached", target.pid, flags=flags) as profile:
            wait_for_cpu(target.pid, 1)
    work = profile.share("Split.work")
    assert work > 0.5
    assert profile.share("JavaMain", "Split.heavy", "Split.work") / work == pytest.approx(
        0.75, 0.06
    )
    assert profile.share("[JIT code]") < 0.01
    assert "names" not in (profile.report["runtimes"][0]["reason"] or "")


def test_a_jvm_without_frame_pointers_has_names_and_skips_no_caller(tmp_path):
    command, *_ = hotspot(tmp_path)
    with profiling.started([*command, "60"]) as target:
        wait_for_cpu(target.pid, 0.5)
        flags = [*FAST, "--no-web"]
        with profiling.attached(tmp_path / "attached", target.pid, flags=flags) as profile:
            wait_for_cpu(target.pid, 0.5)
    assert profile.share("Split.work") > 0.5
    assert {stack[1:3] for stack in profile.under("Split.work")} == {("[truncated]", "Split.work")}
    assert "PreserveFramePointer" in profile.report["runtimes"][0]["reason"]


def test_a_jvm_s_thread_that_sleeps_throughout_has_names(tmp_path):
    (tmp_path / "Idle.java").write_text(
        "class Idle { static void rest() throws Exception { System.out.println(); "
        "Thread.sleep(600000); } public static void main(String[] a) throws Exception { rest(); } }"
    )
    run("javac", tmp_path / "Idle.java")
    compiled = ["-Xcomp", "-XX:CompileCommand=quiet", "-XX:CompileCommand=compileonly,Idle::*"]
    flags = ["-XX:+PreserveFramePointer", "-XX:-Inline", *compiled]
    command = [needs.tool("java"), *flags, "-cp", tmp_path, "Idle"]
    with profiling.started(command, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        path = tmp_path / "idle"
        flags = [*profiling.CPU_ONLY, "--off-cpu", "--duration", "2"]
        profiling.ebpfprof("attach", "--no-web", "-o", path, *flags, target.pid)
    stacks = profiling.Profile(path).folded(profile="offcpu")
    assert profiling.under(stacks, "JavaMain", "Idle.main", "Idle.rest", "JVM_Sleep")


def test_a_script_passes_the_flags_on_unless_they_are_turned_off(tmp_path):
    script = ["sh", "-c", 'echo "$JAVA_TOOL_OPTIONS$NODE_OPTIONS$MONO_DEBUG$ERL_OTP25_FLAGS"']
    assert "PreserveFramePointer" in profiling.run(tmp_path / "on", script).stdout
    flags = [*profiling.CPU_ONLY, "--no-jit-flags"]
    assert profiling.run(tmp_path / "off", script, flags).stdout == "\n"
