import os
import re
import subprocess
from pathlib import Path

from tests import needs, synthetic, vectors


def test_javascript_passes_the_shared_cases(tmp_path):
    for name in ("queries", "diff"):
        path = vectors.write_recording(tmp_path / name, vectors.load(name)["samples"])
        (tmp_path / f"{name}.html").write_bytes(synthetic.export(path, "html"))
    for name, write in vectors.RANGE_RECORDINGS.items():
        (tmp_path / f"{name}.html").write_bytes(synthetic.export(write(tmp_path / name), "html"))
    command = [needs.tool("node"), "--test", Path(__file__).with_name("vectors.test.js")]
    environment = os.environ | {"EXPORTS": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\bpass [1-9]", result.stdout)
