import hashlib
import subprocess
from pathlib import Path

import pytest

from tests import needs

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile a file of tests/programs, optimised and without frame pointers, once per flag set."""
    folder = tmp_path_factory.mktemp("programs")

    def compile_program(source, *flags, compiler=None, name=None):
        compiler = compiler or ("g++" if source.endswith(".cc") else "gcc")
        variant = hashlib.sha1(repr((source, flags, compiler)).encode()).hexdigest()[:8]
        output = folder / variant / (name or Path(source).stem)
        if not output.exists():
            output.parent.mkdir(exist_ok=True)
            command = [needs.tool(compiler), "-O2", "-fomit-frame-pointer", PROGRAMS / source]
            subprocess.run([*command, "-o", output, *flags], check=True)
        return output

    return compile_program
