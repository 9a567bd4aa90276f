import pytest

from tests.vm import guest


@pytest.mark.long
@pytest.mark.timeout(1000)
def test_a_kill_amid_setting_breakpoints_leaves_none():
    """On a kernel with multi links, which spend the most time on their breakpoints."""
    result = guest.run("6.12", ["python", "-m", "tests.vm.killed_midway"], timeout=900)
    assert (result.status, result.stdout) == (0, "3 leaks were swept\n"), result.stderr
