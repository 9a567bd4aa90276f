"""One test of each kind in tests/integration/harm, on Debian's own kernels."""

import pytest

from tests.vm import guest

pytestmark = [pytest.mark.long, pytest.mark.timeout(3700)]

KINDS = {
    "return addresses": ["test_allocators.py", "-k", "default"],
    "moved code": ["test_moved_code.py", "-k", "(node and flags0) or variant0 or variant1"],
    "debugger": ["test_debugger.py", "-k", "not kept"],
    "unattended": ["test_unattended.py"],
    "shared pages": ["test_shared_pages.py", "-k", "unshared"],
    "hung file system": ["test_hung_file_system.py", "-k", "attaching or armed"],
    "jvm": ["test_jvm.py", "-k", "typo or reuses"],
}


@pytest.mark.parametrize("series", guest.CHOSEN)
@pytest.mark.parametrize("kind", KINDS)
def test_no_harm(series, kind):
    file, *choice = KINDS[kind]
    flags = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--timeout",
        1200,
        f"tests/integration/harm/{file}",
        *choice,
    ]
    result = guest.run(series, ["env", "CI=true", "python", "-m", "pytest", *flags], timeout=3600)
    print(result.stdout)
    assert result.status == 0, result.stderr
