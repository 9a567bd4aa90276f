import pytest

from tests.system.host import Cgroup, build_tenants


@pytest.fixture(scope="session")
def tenants(tmp_path_factory):
    return build_tenants(tmp_path_factory.mktemp("tenants"))


@pytest.fixture
def cgroup():
    with Cgroup() as made:
        yield made
