"""Tells the application's own code from that of its runtime and of the libraries that it uses."""

import re
from collections.abc import Sequence

from ebpfprof.analysis.pauses import program_frames
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording

# Where package managers and toolchains put source files.
_LIBRARY_FILE = re.compile(
    r"/(site-packages|dist-packages|gems|node_modules|pkg/mod|\.cargo/registry|include/c\+\+)/"
    r"|/(lib|lib64|share)/[a-z]+[-/]?\d[\d.]*t?/|^/usr/(include|local/\w+/src)/"
    r"|^<frozen |^node:|^/rustc/|^/rust/deps/"
)
_LIBRARY_FUNCTION = re.compile(
    r"<?(std|core|alloc|__gnu_cxx)::|(javax?|jdk|sun|com\.sun|kotlin|scala)[./]|System\."
)
_LIBRARY_PATH = re.compile(r"(^(/usr)?/lib(64)?/|/(site|dist)-packages/|/gems/).*\.so(\.|$)")


class OwnCode:
    def __init__(self, recording: Recording) -> None:
        modules = (module for module, _ in recording.modules())
        self._libraries = {module.name for module in modules if _LIBRARY_PATH.search(module.path)}

    def frames(self, path: Sequence[Label]) -> list[Label]:
        """Those of a path from the root, innermost first; if it has none, its libraries' frames."""
        frames = program_frames([label for label in path if label.kind != "kernel"])
        return [label for label in frames if not self._is_library(label)] or frames

    def _is_library(self, label: Label) -> bool:
        return bool(
            (label.kind != "managed" and label.module in self._libraries)
            or _LIBRARY_FILE.search(label.file or "")
            or _LIBRARY_FUNCTION.match(label.function)
        )
