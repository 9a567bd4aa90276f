"""Hatch's build hook: puts the compiled files and the dashboard into the wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Hatch loads this file by its path, so its neighbours cannot be imported.
COMPILE = runpy.run_path(str(Path(__file__).with_name("compile.py")))


class WheelHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        # Each version gives the verifier different code, so only the tested one will do.
        return ["ziglang~=0.17.1"] if COMPILE["needs_zig"]() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable":
            list(COMPILE["compile_all"](root / "ebpfprof"))
            return
        # This keeps stale objects out of the wheel, and root's files out of the checkout.
        self.scratch = tempfile.TemporaryDirectory()
        files = build_data["force_include"]
        for path in COMPILE["compile_all"](Path(self.scratch.name, "ebpfprof")):
            files[str(path)] = str(path.relative_to(self.scratch.name))
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"
        files[str(root / "web")] = "ebpfprof/web"
