"""Install what test-tools.toml lists. Run as root, from the repository, with its venv.

With the argument `long`, install instead what only the long tests need.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

SCRIPTS = Path(__file__).parent
TOOLS = Path(os.environ["EBPFPROF_TOOLS"])


def create_environment(prefix: Path, specs: list[str]) -> None:
    stamp = prefix / ".specs"
    if stamp.exists() and stamp.read_text().split() == specs:
        return
    print(f"Installing {' '.join(specs)} in {prefix}", flush=True)
    shutil.rmtree(prefix, ignore_errors=True)
    if shutil.which("micromamba"):
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, *channel, *specs], check=True)
    else:
        asyncio.run(create_with_rattler(prefix, specs))
    stamp.write_text(" ".join(specs))


async def create_with_rattler(prefix: Path, specs: list[str]) -> None:
    """rattler is the conda project's own installer library, and pip can install it."""
    import rattler

    host = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=host)
    await rattler.install(records, prefix, show_progress=False)


def main() -> None:
    os.umask(0o022)  # Some tests run these tools as another user.
    wanted = tomllib.loads((SCRIPTS / "test-tools.toml").read_text())
    if sys.argv[1:] == ["long"]:
        wanted |= wanted["long"]
    if subprocess.call([SCRIPTS / "apt-install", *wanted["debian"]]):
        sys.exit("Debian's packages for the tests could not be installed.")
    TOOLS.mkdir(parents=True, exist_ok=True)
    for name, specs in wanted["conda"].items():
        try:
            create_environment(TOOLS / name, specs)
        except Exception as error:
            print(f"No {name}, so the tests that need it will not run: {error}", file=sys.stderr)
    if subprocess.call([sys.executable, "-m", "tests.vm.kernels", *wanted["kernels"]]):
        print("A kernel is missing, so the tests that need it will not run.", file=sys.stderr)


if __name__ == "__main__":
    main()
