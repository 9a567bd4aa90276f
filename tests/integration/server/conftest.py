from tests.unit.server.conftest import server as server
from tests.unit.server.conftest import shop as shop
from tests.unit.server.live_server import live as live
