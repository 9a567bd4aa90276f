"""What Python and the BPF programs must agree on."""

import contextlib
import pkgutil

import pytest

from ebpfprof.capture.collectors.heap import survivors
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.session.record import load_bpf
from ebpfprof.capture.settings import Settings
from ebpfprof.common import unwind_rules as rules
from ebpfprof.common.collectors import COLLECTORS
from ebpfprof.recording.model import Unmeasured, UnwindStatus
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
        ("rule_kind", "RULE_", rules.RuleKind),
        ("saved", "SAVED_", rules.Saved),
    ],
)
def test_enums(types, name, prefix, ours):
    assert types.enum(name) == {prefix + member.name: member.value for member in ours}


def test_the_stack_keys_that_recordings_hold(types):
    keys = types.enum("stack_key")
    assert [keys[f"STACK_{key.name}"] for key in Unmeasured] == list(Unmeasured)


def test_a_fingerprint_has_as_many_words_on_both_sides():
    assert types_of("heap").struct("survivor")["words"].shape == (survivors.WORDS,)


def test_every_profile_that_can_be_emitted_is_declared_with_a_unit(types):
    """Python too can emit only the profiles of this enum."""
    emitted = {name.removeprefix("PROFILE_").lower() for name in types.enum("profile")} - {"count"}
    declared = {each for spec in COLLECTORS for each in (*spec.profiles, *spec.auxiliary)}
    assert sorted(profile.name for profile in declared) == sorted(emitted)
    assert {profile.unit for profile in declared} == {"nanoseconds", "bytes", "count"}


@pytest.mark.parametrize("spec", COLLECTORS, ids=lambda spec: spec.name)
def test_a_declaration_names_its_class(spec):
    collector = pkgutil.resolve_name(f"ebpfprof.capture.collectors.{spec.implementation}")
    assert collector.name == spec.name


def test_rules(types):
    assert sorted(types.struct("rule").names) == sorted(rules.Rule._fields)
