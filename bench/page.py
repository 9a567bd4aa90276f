"""docs/performance.md: an introduction, one table of figures, and each benchmark's method."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.figures import Figure

_HEADER = "| Benchmark | Figure | ebpfprof | Peer | Target | Met |\n|---|---|---|---|---|---|\n"
_MET = {True: "yes", False: "**no**", None: ""}


def row(name: str, figure: Figure) -> str:
    return f"| [{name}](#{name}) | {' | '.join(figure[:4])} | {_MET[figure.met]} |"


@dataclass
class Page:
    introduction: str = ""
    rows: dict[str, list[str]] = field(default_factory=dict)
    methods: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Page":
        page = cls(text.partition(_HEADER)[0])
        for line in re.finditer(r"(?m)^\| \[(\w+)\]\(#\1\) .*", text):
            page.rows.setdefault(line[1], []).append(line[0])
        page.methods = dict(re.findall(r"(?ms)^### (\w+)\n\n(.*?)\s*(?=^### |\Z)", text))
        return page

    def text(self, order: Iterable[str]) -> str:
        """Benchmarks that are not in `order` are left out."""
        names = [name for name in order if name in self.rows]
        table = "".join(f"{line}\n" for name in names for line in self.rows[name])
        methods = "".join(f"\n### {name}\n\n{self.methods[name]}\n" for name in names)
        return f"{self.introduction}{_HEADER}{table}\n## Methods\n{methods}"
