"""Snapshots of Node, against V8's own figures."""

import collections
import json

import pytest

from tests import needs
from tests.integration.snapshots import taking

PROGRAMS = taking.PROGRAMS / "node"
VERSIONS = ["node", *(pytest.param(f"node{n}", marks=pytest.mark.long) for n in (22, 24))]


@pytest.fixture(scope="module", params=VERSIONS)
def node(request):
    name = request.param
    return needs.tool(name) if name == "node" else needs.file(needs.TOOLS / name / "bin/node")


@pytest.fixture(scope="module")
def holders(node, tmp_path_factory):
    """Our snapshot, V8's statistics, and the counts by name in V8's snapshot."""
    path = tmp_path_factory.mktemp("node") / "own.heapsnapshot"
    with taking.ready([node, "--expose-gc", PROGRAMS / "holders.cjs"], text=True) as process:
        found = taking.memory(process.pid)
        print(path, file=process.stdin, flush=True)
        assert process.stdout.readline() == "written\n"
    return found, json.loads(process.first_line), counts_in(json.loads(path.read_text()))


def counts_in(snapshot):
    meta, nodes = snapshot["snapshot"]["meta"], snapshot["nodes"]
    kinds, names = (nodes[place :: len(meta["node_fields"])] for place in (0, 1))
    wanted = meta["node_types"][0].index("object")
    return collections.Counter(
        snapshot["strings"][name] for kind, name in zip(kinds, names, strict=True) if kind == wanted
    )


def count(found, path, name):
    types = taking.holder(found, path)["types"]
    return sum(each["objects"] for each in types if each["type"] == name)
