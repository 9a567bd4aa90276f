import pytest

from tests.unit.server import shop as shop_recording
from tests.unit.server.client import serving
from tests.unit.server.live_server import live as live


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return shop_recording.write(tmp_path_factory.mktemp("shop") / "shop.ebpfprof")


@pytest.fixture(scope="session")
def server(shop):
    with serving(shop) as listener:
        yield listener
