"""Real programs of each compiled runtime, under `run`, attached to, and in a container."""

import re

from ebpfprof.common.runtimes import prepared_environment
from tests import profiling


def test_the_jvms_that_java_starts_get_the_flags_too():
    environment = prepared_environment({})
    assert b"-XX:+PreserveFramePointer" in environment[b"JAVA_TOOL_OPTIONS"]


def test_run_keeps_what_the_user_has_set():
    given = {
        b"NODE_OPTIONS": b"--max-old-space-size=99",
        b"MONO_DEBUG": b"casts",
        b"JAVA_TOOL_OPTIONS": b"-XX:-PreserveFramePointer",
        b"ERL_OTP27_FLAGS": b"+JPperf false",
    }
    environment = prepared_environment(given)
    assert re.fullmatch(rb"--perf-basic.* --max-old-space-size=99", environment[b"NODE_OPTIONS"])
    assert environment[b"MONO_DEBUG"] == b"casts,disable_omit_fp"
    assert environment[b"JAVA_TOOL_OPTIONS"].endswith(b" -XX:-PreserveFramePointer")
    assert environment[b"ERL_OTP27_FLAGS"] == b"+JPperf false"
    assert prepared_environment(environment) == environment


def test_doctor_names_the_flags():
    text = profiling.ebpfprof("doctor", check=False).stdout
    assert all(f in text for f in ("+JPperf", "--jitmap", "--perf-basic-prof", "FramePointer"))
