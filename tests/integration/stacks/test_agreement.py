"""What Python and the BPF programs must agree on."""

import contextlib

import pytest

from ebpfprof.capture.collectors.settings import Settings
from ebpfprof.capture.session.record import load_bpf
from ebpfprof.common import unwind_rules as rules
from ebpfprof.recording.model import PROFILES, UnwindStatus
from tests import needs


@pytest.fixture(scope="module")
def types():
    needs.root()
    with contextlib.closing(load_bpf(Settings())) as bpf:
        return bpf.core.types


@pytest.mark.parametrize(
    ("name", "prefix", "ours"),
    [
        ("unwind_status", "UNWIND_", UnwindStatus),
        ("rule_kind", "RULE_", rules.Kind),
        ("saved", "SAVED_", rules.Saved),
    ],
)
def test_enums(types, name, prefix, ours):
    assert types.enum(name) == {prefix + member.name: member.value for member in ours}


def test_profiles(types):
    """BPF has further ones, which the report reads and no view draws."""
    assert types.enum("profile").keys() >= {f"PROFILE_{name.upper()}" for name in PROFILES}


def test_rules(types):
    assert types.struct("rule").descr == rules.RULE.descr
