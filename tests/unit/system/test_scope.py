"""Who is profiled, against the kernel's own account."""

from pathlib import Path

import pytest

from ebpfprof.capture.process import cgroups
from ebpfprof.capture.process.cgroups import labels_of
from ebpfprof.common.remote.mounts import Mount
from tests.unit.system.host import CONTAINER


@pytest.mark.parametrize(
    ("path", "unit", "container"),
    [
        ("/", None, None),
        ("/system.slice/nginx.service", "nginx.service", None),
        ("/user.slice/user@1000.service/app.slice/run-r1.scope", "run-r1.scope", None),
        (f"/docker/{CONTAINER}", None, CONTAINER),
        (f"/kubepods/pod1/cri-containerd-{CONTAINER}.scope/init", ..., CONTAINER),
        (f"/kubepods-burstable-pod1_2.slice:cri-containerd:{CONTAINER}", None, CONTAINER),
        (f"/system.slice/k3s.service/pod1.slice:cri-containerd:{CONTAINER}", ..., CONTAINER),
        (f"/system.slice:docker:{CONTAINER}", None, CONTAINER),
        (f"/pod1.slice:crio-conmon:{CONTAINER}", None, None),
        (f"/machine.slice/libpod-conmon-{CONTAINER}.scope", ..., None),
    ],
)
def test_labels(path, unit, container):
    labels = labels_of(path)
    assert (labels["cgroup"], labels.get("container")) == (path, container)
    assert unit is ... or labels.get("unit") == unit


@pytest.mark.parametrize(
    ("unified", "v1", "expected"),
    [
        (None, "/web.service", {"cgroup": "/web.service", "unit": "web.service"}),
        ("/", f"/docker/{CONTAINER}", {"cgroup": f"/docker/{CONTAINER}", "container": CONTAINER}),
        ("/web.service", "/", {"cgroup": "/web.service", "unit": "web.service"}),
        (
            "/runtime.service",
            f"/docker/{CONTAINER}",
            {"cgroup": "/runtime.service", "unit": "runtime.service", "container": CONTAINER},
        ),
    ],
)
def test_the_v1_tree_tells_what_cgroup2_does_not(tmp_path, monkeypatch, unified, v1, expected):
    mounts, ids = [], []
    for kind, path, options in ("cgroup2", unified, []), ("cgroup", v1, ["pids"]):
        (folder := Path(f"{tmp_path}/{kind}{path}")).mkdir(parents=True)
        ids.append(folder.stat().st_ino & 0xFFFFFFFF)
        mounts += [Mount(0, Path("/"), tmp_path / kind, kind, options)] if path else []
    monkeypatch.setattr(cgroups, "_mounts", lambda: mounts)
    assert cgroups.Cgroups(None).labels(*ids) == expected
