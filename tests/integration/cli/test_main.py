import pytest

from tests import synthetic
from tests.profiling import ebpfprof


@pytest.mark.parametrize(
    ("words", "redirection", "status"),
    [
        ("report", ">&-", 0),
        ("export --format pprof", ">&-", 0),
        ("diff --fail-above 5 a", ">&-", 3),
        ("report", "1< /dev/null", 1),
    ],
)
def test_a_closed_stdout_keeps_the_status(tmp_path, words, redirection, status):
    for name in "ab":
        synthetic.write(tmp_path / name, [(f"main;{name}",)] * 200)
    prefix = ["sh", "-c", f'exec "$@" {redirection}', "-"]
    result = ebpfprof(*words.split(), "b", prefix=prefix, cwd=tmp_path, check=False)
    assert result.returncode == status
