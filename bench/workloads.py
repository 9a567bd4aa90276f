"""Real programs that stay busy for as long as they are needed."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from tests import profiling
from tests.ports import free_port

_PERL = "my %h; while (1) { $h{$_ % 1000} = join ',', map { $_ * 2 } 1 .. 20 for 1 .. 10000 }"
_PYTHON = "import json\nwhile True: json.loads(json.dumps([{'n': n} for n in range(1000)]))"
_CXX_UNIT = """
struct Key{n} {{ int a; auto operator<=>(const Key{n} &) const = default; }};
int use{n}(std::map<Key{n}, std::vector<Key{n}>> &m) {{
    for (auto &[k, v] : m) std::stable_sort(v.begin(), v.end());
    return m[{{{n}}}].size();
}}
"""


@contextlib.contextmanager
def running(name: str, folder: Path) -> Iterator[int]:
    """The PID of `perl`, `python3`, `redis` under load, or one long `clang` compile."""
    with contextlib.ExitStack() as stack:

        def start(*command: object) -> int:
            return int(
                stack.enter_context(profiling.started(command, stdout=subprocess.DEVNULL)).pid
            )

        if name == "perl":
            pid = start("perl", "-e", _PERL)
        elif name == "python3":
            pid = start("/usr/bin/python3", "-c", _PYTHON)
        elif name == "clang":
            headers = "".join(f"#include <{header}>\n" for header in ("algorithm", "map", "vector"))
            source = folder / "long.cc"
            source.write_text(headers + "".join(_CXX_UNIT.format(n=n) for n in range(400)))
            pid = start("clang++", "-std=c++20", "-O2", "-c", source, "-o", folder / "long.o")
        else:
            port = free_port()
            pid = start("redis-server", "--port", port, "--bind", "127.0.0.1", "--save", "")
            time.sleep(0.3)
            start(
                "redis-benchmark", "-p", port, "-l", "-P", 8, "-t", "set,get,incr,zadd", "-r", 9999
            )
        time.sleep(0.3)
        yield pid
