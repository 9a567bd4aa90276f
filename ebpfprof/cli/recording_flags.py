"""The flags that every recording command has."""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from ebpfprof.capture.collectors.settings import Settings
from ebpfprof.cli.web_flags import web_flags
from ebpfprof.common.allocators.declaration import Declaration, read_declaration
from ebpfprof.common.text import parse_duration
from ebpfprof.server.settings import WebSettings, bind

if TYPE_CHECKING:
    from ebpfprof.capture.session.targets import Targets

MAX_HZ = 20_000


@dataclass(frozen=True)
class Request:
    """A recording as the flags describe it."""

    settings: Settings
    duration_s: float | None
    path: Path | None
    force: bool
    web: WebSettings | None

    def record(
        self, targets: "Targets", name: str, report_to: TextIO, *, as_json: bool = False
    ) -> None:
        from ebpfprof.capture.session.record import default_path, record
        from ebpfprof.server.process import Output
        from ebpfprof.worker.client import Worker

        # Forked before the token is read.
        with Worker(fork=True) as worker:
            listener = bind(self.web) if self.web else None
            output = Output(
                self.path or default_path(name), self.force, listener, report_to, as_json
            )
            record(targets, self.settings, output, worker, self.duration_s)


def require_recording_host() -> None:
    # Imports make no garbage, and collecting in a fork copies the pages that it shares. Each of
    # the three processes turns the collector on again when it has started.
    gc.disable()
    from ebpfprof.capture.kernel.clock import use_host_clock
    from ebpfprof.capture.kernel.host import require_fit_host
    from ebpfprof.capture.process import procfs
    from ebpfprof.cli.checks.python import check_python

    require_fit_host()
    check_python()
    procfs.require_own_namespace()
    use_host_clock()


def _duration(_context: click.Context, _flag: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        seconds = parse_duration(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise click.BadParameter(f"{text!r} is not a length of time, such as 30, 30s, 5m or 1h.")
    return seconds


def _overhead(_context: click.Context, _flag: click.Parameter, text: str) -> float | None:
    if text == "off":
        return None
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = 0
    if not 0 < percent <= 100:
        raise click.BadParameter(f"{text!r} is neither a percentage, such as 3 or 0.1, nor `off`.")
    return percent / 100


def _pools(
    _context: click.Context, _flag: click.Parameter, paths: tuple[Path, ...]
) -> tuple[Declaration, ...]:
    return tuple(map(read_declaration, dict.fromkeys(paths)))


_FLAGS = [
    click.option(
        "-d",
        "--duration",
        callback=_duration,
        metavar="TIME",
        help="Stop after 30, 30s, 5m or 1h.  [default: at Ctrl-C or the target's exit]",
    ),
    click.option(
        "-o",
        "--output",
        type=click.Path(path_type=Path, readable=False),
        metavar="FILE",
        help="The recording.  [default: a new file in this folder]",
    ),
    click.option("--force", is_flag=True, help="Overwrite an existing recording."),
    click.option(
        "--hz",
        type=click.IntRange(1, MAX_HZ),
        default=Settings.hz,
        show_default=True,
        metavar="N",
        help="CPU samples a second.",
    ),
    click.option(
        "--unwind",
        type=click.Choice(["auto", "dwarf"]),
        default=Settings.unwind,
        show_default=True,
        help="`auto` follows frame pointers where there is no unwind information.",
    ),
    click.option(
        "--max-overhead",
        callback=_overhead,
        default="3",
        show_default=True,
        metavar="PERCENT|off",
        help="The most by which the targets' own CPU time may grow.",
    ),
    click.option(
        "--heap",
        type=click.Choice(["off", "sampled", "exact"]),
        default=Settings.heap,
        show_default=True,
        help="Native heap probes. `exact` implies --max-overhead off.",
    ),
    click.option(
        "--pools",
        type=click.Path(path_type=Path, readable=False),
        multiple=True,
        callback=_pools,
        metavar="FILE",
        help="Count the objects of a pool allocator that this TOML file declares.",
    ),
    click.option(
        "--calls",
        multiple=True,
        metavar="PATTERN",
        help="Count and time every call of the functions that match, whatever that costs.",
    ),
    click.option("--no-gc", "gc", flag_value=False, default=True, help="No GC probes."),
    click.option("--off-cpu", is_flag=True, help="Where threads sleep, block and wait for a CPU."),
    click.option("--locks", is_flag=True, help="Who waits for locks, and who holds them."),
]


def recording_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and passes them as `request`. Those named as in `Settings` go there."""

    @functools.wraps(command)
    def with_request(
        duration: float | None,
        output: Path | None,
        force: bool,
        web: WebSettings | None,
        **rest: Any,
    ) -> Any:
        chosen = {name: rest.pop(name) for name in Settings.__dataclass_fields__ if name in rest}
        if chosen["heap"] == "exact":
            chosen["max_overhead"] = None
        return command(request=Request(Settings(**chosen), duration, output, force, web), **rest)

    return functools.reduce(lambda inner, flag: flag(inner), _FLAGS[::-1], web_flags(with_request))
