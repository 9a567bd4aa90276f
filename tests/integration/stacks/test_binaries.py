"""Names from stripped, split and damaged binaries, from the sample to the export."""

import re
import shutil
import struct
import subprocess

import pytest

from tests import needs, profiling
from tests.unit.worker import naming
from tests.unit.worker.naming import objcopy

DWARF = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "999"]


def build_id_path(folder, program):
    build_id = naming.build_id(program)
    path = folder / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def test_a_stripped_function_is_one_row_until_its_debug_info_is_installed(build, tmp_path):
    full = build("nested.c", "-g", "-rdynamic")
    objcopy("--strip-all", full, tmp_path / "nested")
    profile = profiling.run(tmp_path / "run", [tmp_path / "nested", 0.4], DWARF)
    unnamed = f"nested+{naming.nm(full)['spin'].start:#x}"
    assert {stack[stack.index("heavy") + 1] for stack in profile.under("heavy", unnamed)} == {
        unnamed
    }
    assert profile.share("main", unnamed) > 0.9

    (tmp_path / "nested").unlink()
    objcopy("--only-keep-debug", full, build_id_path(tmp_path / "debug", full))
    later = {"EBPFPROF_DEBUG_DIRS": str(tmp_path / "debug")}
    assert re.search(
        r";heavy \(\S*nested.c:6\);spin \(\S*spin.h:\d+\)",
        profiling.ebpfprof("export", profile.path, "--lines", env=later).stdout,
    )


def test_every_kind_of_debug_file_is_used_and_kept_in_the_recording(build, tmp_path):
    (folder := tmp_path / "programs").mkdir()
    kinds = {
        kind: build("nested.c", "-g", f"-Wl,--build-id=0x{index:040x}", *flags)
        for index, (kind, *flags) in enumerate(
            [["buildid", "-fno-asynchronous-unwind-tables"], ["link"], ["mini"], ["packed", "-gz"]],
            1,
        )
    }
    for kind, full in kinds.items():
        objcopy("--only-keep-debug", "--compress-debug-sections", full, folder / f"{kind}.dbg")
    shutil.move(folder / "buildid.dbg", build_id_path(folder, kinds["buildid"]))
    objcopy("--strip-all", kinds["buildid"], folder / "buildid")
    objcopy("--strip-all", f"--add-gnu-debuglink={folder}/link.dbg", kinds["link"], folder / "link")
    objcopy("--strip-debug", folder / "mini.dbg")
    subprocess.run([needs.tool("xz"), folder / "mini.dbg"], check=True)
    section = f"--add-section=.gnu_debugdata={folder}/mini.dbg.xz"
    objcopy("--strip-all", section, kinds["mini"], folder / "mini")
    shutil.copy(kinds["packed"], folder / "packed")

    script = "; ".join(f"{folder}/{kind} 0.1" for kind in kinds)
    debug = {"EBPFPROF_DEBUG_DIRS": str(folder)}
    profile = profiling.run(tmp_path / "run", ["sh", "-c", script], DWARF, env=debug)
    shutil.rmtree(folder)
    placed = profile.folded("--lines")
    for kind in kinds:
        assert profile.under(kind, "_start", "main", "heavy", "spin")
        assert any("nested.c:6)" in ";".join(stack) for stack in profiling.under(placed, kind)) == (
            kind != "mini"
        )


def garble_unwind_info(image, library):
    sections = subprocess.check_output([needs.tool("readelf"), "-SW", library], text=True)
    offset, size = (
        int(n, 16) for n in re.search(r"\.eh_frame +\w+ +\w+ (\w+) (\w+)", sections).groups()
    )
    image[offset : offset + size] = b"\xa5" * size


def garble_section_headers(image, _):
    (start,) = struct.unpack_from("<Q", image, 0x28)
    image[start:] = b"\xff" * (len(image) - start)


def cut_short(image, _):
    del image[struct.unpack_from("<Q", image, 0x28)[0] - 200 :]


@pytest.mark.parametrize("damage", [garble_unwind_info, garble_section_headers, cut_short])
def test_a_damaged_library_costs_only_its_own_frames(build, tmp_path, damage):
    good = build("plugin.c", "-shared", "-fPIC", "-DNAME=alpha", "-DFRAME=200")
    source = build("plugin.c", "-shared", "-fPIC", "-DNAME=omega", "-DFRAME=3000")
    image = bytearray(source.read_bytes())
    damage(image, source)
    (tmp_path / "bad.so").write_bytes(image)
    command = [build("plugin_host.c"), 0.3, 1, good, tmp_path / "bad.so"]
    profile = profiling.run(tmp_path / "run", command, DWARF)
    assert profile.share("_start", "use_first", "work", "alpha") > 0.4
    assert not profile.under("use_second", "alpha")
    assert profile.share("use_second") + profile.share("[truncated]") > 0.4
