import os
from pathlib import Path

import pytest

from ebpfprof.common.files import open_regular
from ebpfprof.worker.client.debug_files import open_debug_files

BUILD_ID = "ab" + "cd" * 19
BY_BUILD_ID = f"usr/lib/debug/.build-id/ab/{BUILD_ID[2:]}.debug"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    descriptor = os.open(tmp_path / "root", os.O_PATH)
    yield descriptor
    os.close(descriptor)


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def found(*arguments):
    files = open_debug_files(*arguments)
    paths = [Path(os.readlink(f"/proc/self/fd/{file}")) for file in files]
    for file in files:
        os.close(file)
    return paths


@pytest.mark.parametrize(
    "where",
    [
        f"root/{BY_BUILD_ID}",
        "root/opt/app/app.dbg",
        "root/opt/app/.debug/app.dbg",
        "root/usr/lib/debug/opt/app/app.dbg",
        f"extra/.build-id/ab/{BUILD_ID[2:]}.debug",
        "extra/app.dbg",
        "extra/app",
    ],
)
def test_the_places_of_debug_files(tmp_path, root, monkeypatch, where):
    monkeypatch.setenv("EBPFPROF_DEBUG_DIRS", f"{tmp_path}/missing:{tmp_path}/extra")
    place(tmp_path / where).write_bytes(b"\x7fELF")
    assert found(root, "/opt/app/app", BUILD_ID, "app.dbg") == [tmp_path / where]


def test_links_stay_inside_the_targets_root(tmp_path, root):
    (tmp_path / "outside").write_bytes(b"\x7fELF")
    place(tmp_path / "root" / BY_BUILD_ID).symlink_to(tmp_path / "outside")
    (tmp_path / "root/app.dbg").symlink_to("../outside")
    assert found(root, "/app", BUILD_ID, "app.dbg") == []
    (tmp_path / "root/outside").write_bytes(b"\x7fELF")
    assert found(root, "/app", BUILD_ID, "app.dbg") == [tmp_path / "root/outside"]


def test_only_elf_files_reach_the_worker(tmp_path, root):
    (tmp_path / "root/secret").write_text("password")
    os.mkfifo(place(tmp_path / "root" / BY_BUILD_ID))
    assert found(root, "/app", BUILD_ID, "secret") == []


@pytest.mark.parametrize("text", ["", "..", "a\0b", "\ud800", "x" * 5000, "../../app"])
def test_odd_arguments(root, text):
    assert found(root, text, text, text) == []
    assert found(root, f"/{text}", text, text) == []


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path, tmp_path / "fifo", "/dev/null"):
        with pytest.raises(OSError, match="not a regular file"):
            open_regular(path)
