"""`make install` builds the wheel and installs it, with only the dependencies that it declares."""

import ast
import re
import signal
import subprocess
import sys
import urllib.request

import pytest

from tests import bookshop, needs
from tests.integration.install.prefix import installed_prefix, make

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def prefix(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return installed_prefix(tmp_path_factory.getbasetemp())


@pytest.fixture
def package(prefix):
    (folder,) = prefix.glob("lib/ebpfprof/lib/python3*/site-packages/ebpfprof")
    return folder


def test_it_is_roots_and_readable_by_all(prefix):
    for path in prefix.rglob("*"):
        status = path.stat()
        wanted = 0o5 if path.is_dir() else 0o4
        assert (status.st_uid, status.st_mode & (0o022 | wanted)) == (0, wanted), path


def test_it_carries_the_bpf_objects_and_the_dashboard(package):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    objects = {path.stem for path in package.glob("capture/kernel/objects/*.o")}
    assert objects == {path.stem for path in needs.REPOSITORY.glob("bpf/probes/*.bpf.c")}
    assert files(package / "web") == files(needs.REPOSITORY / "web")


def test_every_import_is_a_declared_dependency(prefix, package):
    """Including imports inside functions, which a short run does not reach."""
    names = set()
    for source in package.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module)
    names.discard("_typeshed")
    python = prefix / "lib/ebpfprof/bin/python"
    subprocess.run([python, "-I", "-c", f"import {', '.join(sorted(names))}"], check=True)


def assert_profiles_and_serves(ebpfprof, package, recording):
    with subprocess.Popen([package / "demo/bookshop"]) as shop:
        try:
            attach = [ebpfprof, "attach", str(shop.pid), "--hz", "499", "-o", recording]
            with subprocess.Popen(attach, cwd="/", stderr=subprocess.PIPE, text=True) as profiler:
                try:
                    line = next(line for line in profiler.stderr if line.startswith("Profiling"))
                    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    page = opener.open(re.search(r"http://[\d.:]+", line)[0]).read().decode()
                    bookshop.wait_for_cpu(shop.pid, seconds=1)
                finally:
                    profiler.send_signal(signal.SIGTERM)
                    errors = profiler.stderr.read()
        finally:
            shop.kill()
    assert profiler.returncode == 0, errors
    assert "<script" in page
    bookshop.check_recording([ebpfprof], recording, samples=300)


def test_it_profiles_a_process_and_serves_the_dashboard(prefix, package, tmp_path):
    assert_profiles_and_serves(prefix / "bin/ebpfprof", package, tmp_path / "shop.ebpfprof")


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_it(source, tmp_path, monkeypatch):
    """Both are made from the last commit."""
    needs.root()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    pip, wanted = ["venv/bin/pip", "--quiet"], f"git+file://{needs.REPOSITORY}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", wanted], check=True)
        (wanted,) = tmp_path.glob("ebpfprof-*-py3-none-linux_x86_64.whl")
        # Installing it must need no compiler.
        monkeypatch.setenv("CLANG", "false")
    subprocess.run([*pip, "install", wanted], check=True)
    (package,) = tmp_path.glob("venv/lib/python3*/site-packages/ebpfprof")
    assert_profiles_and_serves(tmp_path / "venv/bin/ebpfprof", package, tmp_path / "shop.ebpfprof")


def test_it_ships_the_daemons_unit_and_configuration(prefix):
    unit = prefix / "lib/systemd/system/ebpfprof.service"
    program, _, _, config = re.search("ExecStart=(.*)", unit.read_text())[1].split()
    assert (program, config) == (f"{prefix}/bin/ebpfprof", f"{prefix}/etc/ebpfprof.toml")
    assert (prefix / "etc/ebpfprof.toml").is_file()
    assert (prefix / "share/ebpfprof/alerts.yml").is_file()


def test_uninstall_removes_only_what_was_installed(prefix, tmp_path):
    subprocess.run(["cp", "-al", prefix / "bin", prefix / "lib", tmp_path], check=True)
    (tmp_path / "bin/neighbour").touch()
    make("uninstall", tmp_path)
    assert {path.name for path in tmp_path.rglob("*")} == {"bin", "lib", "neighbour"}
