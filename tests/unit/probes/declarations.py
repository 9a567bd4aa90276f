"""What the unit and the integration tests of test_pools.py share."""

from tests.conftest import PROGRAMS

DECLARATION = PROGRAMS / "arena.toml"
