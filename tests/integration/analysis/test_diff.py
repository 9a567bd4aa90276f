import json

import pytest

from tests import needs, profiling
from tests.synthetic import ebpfprof


def test_a_real_function_made_dearer_is_first(build, tmp_path):
    needs.root()
    for name, percent in (("a", 100), ("b", 150)):
        flags = [*profiling.CPU_ONLY, "--no-web", "--hz", 9999, "-o", tmp_path / name]
        program = build("tunable.c", name=f"tunable-{name}")
        profiling.ebpfprof("run", *flags, "--", program, 8000, percent)
    findings = json.loads(ebpfprof("diff", tmp_path / "a", tmp_path / "b", "--json")[1])["findings"]
    assert (findings[0]["function"], findings[0]["caller"]) == ("parse", "main")


@pytest.mark.long
@pytest.mark.timeout(600)
def test_twenty_pairs_of_real_runs_and_one_regression(build, tmp_path):
    def findings(first, second, requests=12000):
        for name, percent in (("a", first), ("b", second)):
            flags = [*profiling.CPU_ONLY, "--hz", 4999, "--force"]
            profiling.run(tmp_path / name, [build("tunable.c"), requests, percent], flags)
        return json.loads(ebpfprof("diff", tmp_path / "a", tmp_path / "b", "--json")[1])["findings"]

    false_findings = [finding for _ in range(20) for finding in findings(100, 100)]
    print(len(false_findings), "findings in 20 pairs")
    assert len(false_findings) <= 1
    # With 30,000 samples a side, a rise of 20% is five deviations beyond what can be seen.
    requests = round(12000 * profiling.shortfall(6, [build("tunable.c"), 12000, 100]))
    assert findings(100, 120, requests)[0]["function"] == "parse"
