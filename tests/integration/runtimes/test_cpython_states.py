"""A sample has the frames of the thread states that are running on its thread, and no others."""

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests import needs, profiling
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import PYTHONS, python, stripped_python
from tests.ports import free_port, wait_until_listening

CHAINS = [
    ("shop",),
    ("blog",),
    ("first_job",),
    ("second_job",),
    ("outer", "middle", "inner", "innermost"),
    ("lender", "borrower"),
]
FUNCTIONS = {name for chain in CHAINS for name in chain} | {"switcher", "in_coroutine"}


@pytest.fixture(scope="module", params=PYTHONS, ids="3.{}".format)
def profile(request, build, tmp_path_factory):
    home, name = python(request.param).parent.parent, f"python3.{request.param}"
    libraries = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-Wl,--no-as-needed", f"-l{name}"]
    program = build("python_states.c", f"-I{home}/include/{name}", *libraries, name=name)
    path = tmp_path_factory.mktemp("states") / "profile"
    return profiling.run(path, ["env", f"PYTHONHOME={home}", program], scenes.FLAGS)


def python_callers(profile, function):
    stacks = profile.under(function, "burn")
    assert stacks.total() > 10 * 10**9 / scenes.HZ, function
    return {tuple(frame for frame in stack if frame in FUNCTIONS) for stack in stacks}


def test_each_sample_has_its_own_python_callers(profile):
    for chain in CHAINS:
        for depth, function in enumerate(chain, 1):
            assert python_callers(profile, f"burn_{function}") == {chain[:depth]}
    assert profile.complete > 0.99


def test_a_thread_has_no_frames_of_the_states_that_it_made_for_others(profile):
    assert python_callers(profile, "burn_without_python") == {()}


def test_native_frames_keep_their_places_between_interpreters(profile):
    path = ("outer", "call_other", "middle", "call_main", "inner", "call_other", "innermost")
    assert profile.under("burn_innermost", "burn") == profile.under("main", *path, "burn")


def test_a_state_is_found_on_a_coroutines_stack(profile):
    path = ("switcher", "call", "in_coroutine")
    assert python_callers(profile, "burn_in_coroutine") == {("switcher", "in_coroutine")}
    assert profile.under("burn_in_coroutine", "burn") == profile.under(*path, "burn")


DEEP = """
import sys, time
sys.setrecursionlimit(5000)
def recurse(depth):
    end = time.process_time() + 0.1
    while not depth and time.process_time() < end: pass
    depth and recurse(depth - 1)
recurse(3000)
"""


@pytest.mark.parametrize("minor", [11, 14])
def test_a_state_that_is_too_deep_keeps_its_innermost_frames(tmp_path, minor):
    command = [stripped_python(minor, tmp_path), "-Sc", DEEP]
    stacks = profiling.run(tmp_path / "profile", command, scenes.FLAGS).under(
        "[truncated]", "recurse"
    )
    assert stacks.most_common(1)[0][0].count("recurse") > 1000


APPLICATION = """
import hashlib, os, zlib
DATA = os.urandom(1 << 20)
def shop(): zlib.compress(DATA)
def blog(): hashlib.sha512(8 * DATA)
def application(environment, start):
    {}()
    start("200 OK", [])
    return []
"""


def test_uwsgi_with_threads_and_several_applications(tmp_path):
    port, names = free_port(), {"shop": "deflate", "blog": "libcrypto"}
    command = [needs.tool("uwsgi"), "--plugin=python3", "--threads=2", "--manage-script-name"]
    command += [f"--http-socket=127.0.0.1:{port}", f"--logto={tmp_path}/log"]
    for name in names:
        (tmp_path / f"{name}.py").write_text(APPLICATION.format(name))
        command.append(f"--mount=/{name}={tmp_path}/{name}.py")

    def ask(name):
        client = HTTPConnection("127.0.0.1", port)
        client.request("GET", f"/{name}")
        assert client.getresponse().status == 200
        client.close()

    with profiling.started(command, env={}) as server, ThreadPoolExecutor(2) as clients:
        wait_until_listening(server, port)
        list(clients.map(ask, names))
        flags = [*scenes.FLAGS, "--no-web"]
        with profiling.attached(tmp_path / "profile", server.pid, flags=flags) as profile:
            list(clients.map(ask, 8 * [*names, *reversed(names)]))
    for name, library in names.items():
        own = [stack for stack in profile.stacks if any(f.startswith(library) for f in stack)]
        assert {tuple(frame for frame in stack if frame in names) for stack in own} == {(name,)}
