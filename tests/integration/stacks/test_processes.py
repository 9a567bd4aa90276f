"""Samples keep the right process, names and total through fork, exec, dlopen and exit."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from tests import needs, profiling

DWARF = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "999"]
ATTACH = [*DWARF, "--no-web"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
WAITING = {**PIPES, "env": {"WAIT": "1"}}


def plugin(build, name, frame):
    return build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}", f"-DFRAME={frame}")


def renamed(build, function):
    """`nested`, with another name for its heavy function."""
    return build("nested.c", f"-Dheavy={function}", name="nested")


def seconds(stacks):
    return stacks.total() / 1e9


@pytest.mark.parametrize(("each", "rounds"), [(0.2, 2), (0.002, 200)])
def test_libraries_at_one_address_keep_their_own_names(build, tmp_path, each, rounds):
    libraries = plugin(build, "alpha", 200), plugin(build, "omega", 3000)
    profile = profiling.run(
        tmp_path / "run", [build("plugin_host.c"), each, rounds, *libraries], DWARF
    )
    assert len(set(profile.stdout.split())) == 1
    assert not profile.under("use_first", "omega")
    assert not profile.under("use_second", "alpha")
    assert profile.under("alpha") == profile.under("_start", "use_first", "work", "alpha")
    assert profile.under("omega") == profile.under("_start", "use_second", "work", "omega")
    assert min(profile.share("alpha"), profile.share("omega")) > 0.35


def test_fork_spin_exec_spin(build, tmp_path):
    command = [build("lifecycle.c"), 0.3, "exec", build("nested.c"), 0.3]
    profile = profiling.run(tmp_path / "run", command, DWARF)
    before = profile.under("lifecycle", "_start", "main", "before_exec", "spin")
    after = profile.under("nested", "_start", "main", "spin")
    assert (seconds(before), seconds(after)) == pytest.approx((0.3, 0.3), rel=0.2)
    assert not profile.under("nested", "before_exec", "spin")
    assert not profile.under("lifecycle", "heavy")


def test_hundreds_of_short_processes(build, tmp_path):
    loop = f"for i in $(seq 100); do {build('shapes.c', '-g')} 0.05 callback; done"
    profile = profiling.run(tmp_path / "run", ["sh", "-c", f"{loop} & {loop}; wait"], DWARF)
    print(f"{profile.complete:.2%} complete")
    assert profile.complete >= 0.99
    assert seconds(profile.under("shapes", "_start", "compare", "spin")) == pytest.approx(
        10, rel=0.1
    )


@pytest.mark.parametrize("work", [["1.5", "mixed"], ["0.0005", "brief", "2500"]])
def test_the_total_is_the_kernels_own_account(build, tmp_path, work):
    flags = [*profiling.CPU_ONLY, "--hz", "4999"]
    profile = profiling.run(tmp_path / "run", [build("lifecycle.c"), *work], flags)
    print(seconds(profile.stacks), "s; by the kernel", profile.stdout)
    assert seconds(profile.stacks) == pytest.approx(float(profile.stdout), rel=0.03)
    assert profile.complete >= 0.99


def test_attach_follows_later_threads_and_children_and_nobody_else(build, tmp_path):
    program = build("lifecycle.c")
    with (
        profiling.started([renamed(build, "stranger"), 60]),
        profiling.started([program, 0.2, "threads"], **WAITING) as threads,
        profiling.started([program, 0.2, "exec", build("nested.c")], **WAITING) as forks,
        profiling.attached(tmp_path / "run", threads.pid, forks.pid, flags=ATTACH) as profile,
    ):
        threads.communicate("\n")
        forks.communicate("\n")
        assert profile.process.wait() == 0  # the targets' exit ends the run
    assert not profile.under("stranger")
    assert seconds(profile.under("nested", "heavy")) > 0.15
    for name in ("first", "second"):
        own = profiling.under(profile.folded("--thread", name), "start_thread", "in_thread", "spin")
        assert seconds(own) == pytest.approx(0.2, rel=0.25)


def test_a_process_whose_main_thread_has_gone(build, tmp_path):
    with profiling.started([build("lifecycle.c"), 0.3, "orphan"], **PIPES) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "run", target.pid, flags=ATTACH) as profile:
            target.communicate("\n")
    assert profile.share("start_thread", "outlive_main", "spin") > 0.9


def test_a_binary_that_was_deleted_and_replaced(build, tmp_path):
    path = shutil.copy(renamed(build, "original"), tmp_path / "nested")
    with profiling.started([path, 60]) as target:
        os.unlink(path)
        shutil.copy(renamed(build, "impostor"), path)
        profiling.ebpfprof("attach", target.pid, "-d", 0.5, "-o", tmp_path / "run", *ATTACH)
    profile = profiling.Profile(tmp_path / "run")
    assert profile.under("original")
    assert not profile.under("impostor")


def test_a_set_uid_exec_is_followed(build, tmp_path):
    program = shutil.copy(build("nested.c"), tmp_path / "nested")
    needs.root()
    os.chown(program, 65534, 65534)
    os.chmod(program, 0o4755)
    profile = profiling.run(tmp_path / "run", ["sh", "-c", f"{program} 1; true"], DWARF)
    assert profile.share("nested", "_start", "main", "spin") > 0.9


def test_two_containers_with_different_binaries_at_one_path(build, tmp_path):
    (path := tmp_path / "nested").touch()
    one = "unshare --mount --pid --fork sh -c 'mount --bind {} {} && exec {} 0.4'"
    script = " & ".join(one.format(renamed(build, name), path, path) for name in ("left", "right"))
    profile = profiling.run(tmp_path / "run", ["sh", "-c", f"{script}; wait"], DWARF)
    for name in ("left", "right"):
        assert seconds(profile.under("_start", name, "spin")) == pytest.approx(0.3, rel=0.25)


def test_in_a_pid_namespace_with_a_reused_pid(build, tmp_path):
    reuse = "echo 499 > /proc/sys/kernel/ns_last_pid; {} 0.3"
    script = (
        "; ".join(reuse.format(renamed(build, name)) for name in ("earlier", "later")) + "; true"
    )
    namespace = [needs.tool("unshare"), "--pid", "--fork", "--mount-proc"]
    with profiling.started([renamed(build, "outsider"), 60]):
        profile = profiling.run(tmp_path / "run", ["sh", "-c", script], DWARF, prefix=namespace)
    stacks = profile.folded("--pid", 500)
    for name in ("earlier", "later"):
        assert seconds(profiling.under(stacks, "_start", name)) == pytest.approx(0.225, rel=0.25)
    assert not profile.under("outsider")


def test_a_stranger_that_gets_a_targets_pid_is_not_sampled(build, tmp_path):
    needs.root()
    script = """
        cd "$1"; mkfifo go end; stranger=$2; shift 2
        export last=/proc/sys/kernel/ns_last_pid
        sh -c 'read _ < go; echo 499 > $last; sleep 0; : > done; read _ < end' &
        "$@" $! 2> log & profiler=$!
        until grep -q Profiling log; do sleep 0.05; done
        echo > go; until [ -e done ]; do sleep 0.05; done
        echo 499 > $last; "$stranger" 0.3 & echo $!; wait $!
        echo > end; wait $profiler
    """
    attach = [*profiling.EBPFPROF, "attach", "-o", "run", *ATTACH]
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", script, "-", tmp_path]
    command += [renamed(build, "stranger"), *attach]
    output = subprocess.check_output(command, env=profiling.ENVIRONMENT, text=True)
    assert output.startswith("500\n")
    report = profiling.Profile(tmp_path / "run").report
    assert report["cpu"]["samples"] < 50


def test_what_a_stopped_profiler_misses_is_counted_and_drawn(build, tmp_path):
    flags = [*profiling.CPU_ONLY, "--hz", "15000", "--no-web"]
    with profiling.started([build("lifecycle.c"), 1.2, "threads"], **WAITING) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "run", target.pid, flags=flags) as profile:
            profile.process.send_signal(signal.SIGSTOP)
            truth = float(target.communicate("\n")[0])
            time.sleep(0.1)
            profile.process.send_signal(signal.SIGCONT)
    assert profile.report["cpu"]["lost"] > 1000
    assert profile.under("lifecycle", "[lost]")
    assert seconds(profile.stacks) == pytest.approx(truth, rel=0.1)


def test_more_mappings_than_a_layout_holds(build, tmp_path):
    flags = [*profiling.CPU_ONLY, "--hz", "499"]
    profile = profiling.run(tmp_path / "run", [build("generated_code.c"), 0.8, 4300], flags)
    assert profile.share("_start", "main", "call_generated") > 0.7


def test_a_touched_binary_keeps_its_names_and_an_overwritten_one_says_why_not(build, tmp_path):
    program = shutil.copy(build("nested.c"), tmp_path / "nested")
    script = f"{program} 1 & while kill -0 $! 2> /dev/null; do touch {program}; sleep 0.05; done"
    touched = profiling.run(tmp_path / "touched", ["bash", "-c", script], DWARF)
    assert seconds(touched.under("nested", "_start", "main", "spin")) == pytest.approx(1, rel=0.15)

    script = f"{program} 0.3; cp {renamed(build, 'impostor')} {program}"
    overwritten = profiling.run(tmp_path / "overwritten", ["sh", "-c", script], DWARF)
    assert not overwritten.under("impostor")
    assert overwritten.under("heavy") or "overwritten" in overwritten.stderr


def test_missed_news_of_mappings_is_told(build, tmp_path):
    command = [build("lifecycle.c"), 0, "exec", build("generated_code.c"), 0.4, 12000]
    with profiling.started(command, **WAITING) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "run", target.pid, flags=ATTACH) as profile:
            profile.process.send_signal(signal.SIGSTOP)
            target.communicate("\n")
            profile.process.send_signal(signal.SIGCONT)
    assert "missed" in profile.stdout


def test_a_32_bit_child_is_drawn_as_truncated(build, tmp_path):
    command = ["sh", "-c", f"{build('nested.c', '-m32')} 0.3; true"]
    profile = profiling.run(tmp_path / "run", command, DWARF)
    assert profile.share("nested", "[truncated]") > 0.8
    assert profile.report["cpu"]["truncated"]["compat_process"] > 100


@pytest.mark.parametrize("offset", [-10, 100_000])
def test_in_a_time_namespace(tmp_path, offset):
    namespace = [needs.tool("unshare"), "--time", f"--monotonic={offset}", f"--boottime={offset}"]
    script = 'print `cat /proc/self/timens_offsets`; my $s = "x" x (1e3 + rand 1e3) while times < 1'
    profile = profiling.run(tmp_path / "run", ["perl", "-e", script], (), prefix=namespace)
    assert profile.stdout.split()[:3] == ["monotonic", str(offset), "0"]
    report = profile.report
    assert report["cpu"]["seconds"] > 0.8 and profile.complete > 0.99
    assert report["heap"]["allocator"] == "glibc"
    assert 0 <= report["heap"]["start_s"] < report["heap"]["end_s"] <= report["duration_s"]
