"""A collector's declaration is all that the rest of the program needs to know of it."""

import json
import pkgutil
import subprocess
import sys
import textwrap

import pytest

from ebpfprof.capture.collectors import registry
from ebpfprof.capture.settings import Settings
from ebpfprof.common.collectors import COLLECTORS, option_for
from ebpfprof.common.text import quantity
from ebpfprof.recording.selection import profile_named
from tests import needs

MADE_UP = """
import json, sys
from ebpfprof.common.collector_spec import CollectorSpec, Flag, Profile
from ebpfprof.common.collectors import COLLECTORS

flag = Flag("disk_io", False, "Who writes to disk.", switch="Disk")
written = Profile("written", "bytes", "Written bytes", "who writes")
COLLECTORS.append(
    CollectorSpec("disk", "disk:Disk", flag, None, True, (written,), priority=15, cap=0.1)
)
"""


def with_made_up_collector(code, *arguments):
    """Tables are built on import, so this takes a fresh interpreter. Returns the code's `found`."""
    script = f"{MADE_UP}{textwrap.dedent(code)}\nprint(json.dumps(found))"
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, cwd=needs.REPOSITORY))


def test_a_declaration_reaches_the_flags_and_the_config_file(tmp_path):
    config = tmp_path / "my.toml"
    config.write_text('disk_io = true\n[[process]]\nname = "db"\ndisk_io = false\n')
    code = """
        from ebpfprof.cli import attach, system
        given = attach.command.make_context("attach", ["--disk-io", "1"])
        configured = system.command.make_context("system", ["--config", sys.argv[1]])
        values = [context.params["disk_io"] for context in (given, configured)]
        found = given.get_help(), values, configured.meta["rules"]
    """
    help, values, rules = with_made_up_collector(code, config)
    assert "--disk-io" in help and "Who writes to disk." in help
    assert values == [True, True]
    assert rules == [[{"name": "db"}, {"disk_io": False}]]


def test_a_declaration_reaches_the_budget_and_the_stored_settings():
    code = """
        from ebpfprof.capture import budget, settings
        from ebpfprof.capture.collectors import registry
        on = settings.Settings().with_switches_on()
        share = budget.Budget(1).share_of("disk") / budget.AIM
        found = budget.PRIORITY[:4], share, on.stored()["disk_io"], registry.recorded_profiles(on)
    """
    order, share, stored, profiles = with_made_up_collector(code)
    assert (order, share) == (["tracking", "cpu", "disk", "gc"], pytest.approx(0.1))
    assert stored is True and profiles[:2] == ["cpu", "written"]


def test_a_declaration_reaches_the_api(tmp_path):
    code = """
        from pathlib import Path
        from tests.unit.server import client, shop
        with client.serving(shop.write(Path(sys.argv[1]))) as server:
            found = [client.ask(server, f"/api/{name}").json for name in ("summary", "switches")]
    """
    summary, switches = with_made_up_collector(code, tmp_path / "shop.ebpfprof")
    described = {"name": "written", "unit": "bytes", "shows": "who writes", "option": "--disk-io"}
    assert summary["profiles"][-1].items() >= described.items()
    assert summary["switches"]["disk_io"] == "Disk"
    assert switches["processes"][0]["disk_io"] == {"on": False, "changes": []}


def test_a_declaration_gives_its_unit_to_the_exports(tmp_path):
    code = """
        import gzip
        from pathlib import Path
        from ebpfprof.output.formats._pprof_pb2 import Profile as Pprof
        from tests import synthetic
        samples = [synthetic.Sample("main;save", 3_000_000, profile="written")]
        path = synthetic.write(Path(sys.argv[1]), samples)
        names = "pprof", "speedscope", "svg"
        pprof, speedscope, svg = (synthetic.export(path, n, profile="written") for n in names)
        pprof = Pprof.FromString(gzip.decompress(pprof))
        units = [pprof.string_table[each.unit] for each in pprof.sample_type]
        found = units, [each["unit"] for each in json.loads(speedscope)["profiles"]], svg.decode()
    """
    pprof, speedscope, svg = with_made_up_collector(code, tmp_path / "disk.ebpfprof")
    assert pprof == speedscope == ["bytes"]
    assert f"{quantity(3_000_000, 'bytes')}, 100.00%" in svg


@pytest.mark.parametrize("spec", COLLECTORS, ids=lambda spec: spec.name)
def test_a_collector_goes_by_its_declared_name_and_its_profiles_have_units(spec):
    assert pkgutil.resolve_name(f"{registry.__package__}.{spec.implementation}").name == spec.name
    units = {profile.unit for profile in spec.profiles + spec.auxiliary}
    assert units <= {"nanoseconds", "bytes", "count"}


def test_locks_alone_need_the_scheduler_but_not_its_profiles():
    settings = Settings(flags={"heap": "off", "gc": False, "snapshots": False, "locks": True})
    needed = {spec.name for spec in COLLECTORS if spec.flag and registry.is_needed(spec, settings)}
    assert needed == {"locks", "off_cpu"}
    assert registry.recorded_profiles(settings) == ["cpu", "lock_wait", "lock_held"]


def test_a_missing_profile_has_one_option_to_suggest():
    options = [option_for(name) for name in ("cpu", "lock_wait", "inuse_space", "gc_pause")]
    assert options == [None, "--locks", "--heap sampled", None]


def test_auxiliary_profiles_have_their_units():
    assert profile_named("left_space").unit == profile_named("managed_died").unit == "bytes"


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("ebpfprof.common.collectors", "ebpfprof.capture"),
        ("ebpfprof.cli.report", "ebpfprof.capture.collectors"),
        ("ebpfprof.server.routes.api", "ebpfprof.capture"),
        ("ebpfprof.cli.attach", "ebpfprof.capture.kernel"),
        ("ebpfprof.capture.session.record", "ebpfprof.capture.collectors.probing"),
        ("ebpfprof.capture.session.record", "ebpfprof.capture.collectors.off_cpu"),
    ],
)
def test_declarations_import_no_collector(module, unwanted):
    script = f"import sys, {module}; sys.exit({unwanted!r} in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script]) == 0
