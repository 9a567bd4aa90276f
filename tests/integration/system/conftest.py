import pytest

from tests.unit.system.host import Cgroup, build_tenants
from tests.unit.system.stored_runs import run as run


@pytest.fixture(scope="session")
def tenants(tmp_path_factory):
    return build_tenants(tmp_path_factory.mktemp("tenants"))


@pytest.fixture
def cgroup():
    with Cgroup() as made:
        yield made
