"""The flags that every recording command has."""

import functools
import gc
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import click

from ebpfprof.capture.settings import Settings
from ebpfprof.cli.options import PATH, number
from ebpfprof.cli.web_flags import web_flags
from ebpfprof.common.collector_spec import Flag
from ebpfprof.common.collectors import HEAP, flags
from ebpfprof.common.text import parse_duration
from ebpfprof.server.settings import WebSettings, bind

if TYPE_CHECKING:
    from ebpfprof.capture.session.record import Outcome
    from ebpfprof.capture.session.targets import Targets

MAX_HZ = 20_000


class RunOptions(NamedTuple):
    """A recording as the flags describe it."""

    settings: Settings
    duration_s: float | None
    path: Path | None
    force: bool
    web: WebSettings | None

    def record(
        self, targets: "Targets", name: str, report_to: TextIO, *, as_json: bool = False
    ) -> "Outcome":
        from ebpfprof.capture.session.record import default_path, record
        from ebpfprof.server.process import Output
        from ebpfprof.worker.client import Worker

        # Forked before the token is read.
        with Worker(fork=True) as worker:
            listener = bind(self.web) if self.web else None
            path = self.path or default_path(name)
            output = Output(path, self.force, listener, report_to, as_json)
            return record(targets, self.settings, output, worker, self.duration_s)


def require_recording_host() -> None:
    # Imports make no garbage, and collecting in a fork copies the pages that it shares. Each of
    # the three processes turns the collector on again when it has started.
    gc.disable()
    from ebpfprof.capture.kernel.clock import use_host_clock
    from ebpfprof.capture.kernel.host import require_fit_host
    from ebpfprof.capture.process import procfs

    require_fit_host()
    procfs.require_own_namespace()
    use_host_clock()


def _duration(_context: click.Context, _flag: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (seconds := number(text, parse_duration)) > 0:
        raise click.BadParameter(f"{text!r} is not a length of time, such as 30, 30s, 5m or 1h.")
    return seconds


def _overhead(_context: click.Context, _flag: click.Parameter, text: str) -> float | None:
    if text == "off":
        return None
    if not 0 < (percent := number(text.removesuffix("%"))) <= 100:
        raise click.BadParameter(f"{text!r} is neither a percentage, such as 3 or 0.1, nor `off`.")
    return percent / 100


def _collector_option(flag: Flag[object]) -> Callable[..., Any]:
    def read_files(_context: click.Context, _flag: click.Parameter, paths: list[Path]) -> object:
        return tuple(pkgutil.resolve_name(flag.reader or "")(path) for path in dict.fromkeys(paths))

    how: dict[str, Any] = {"is_flag": True, "flag_value": not flag.default, "default": flag.default}
    if flag.choices:
        how = {"type": click.Choice(flag.choices), "default": flag.default, "show_default": True}
    elif flag.metavar:
        how = {"multiple": True, "metavar": flag.metavar}
    if flag.reader:
        how |= {"type": PATH, "callback": read_files}
    return click.option(flag.option, flag.name, help=flag.help, **how)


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
        type=PATH,
        metavar="FILE",
        help="The recording.  [default: a new file in this folder]",
    ),
    click.option("--force", is_flag=True, help="Overwrite an existing recording."),
    click.option(
        "--hz",
        type=click.IntRange(1, MAX_HZ),
        default=Settings().hz,
        show_default=True,
        metavar="N",
        help="CPU samples a second.",
    ),
    click.option(
        "--unwind",
        type=click.Choice(["auto", "dwarf"]),
        default=Settings().unwind,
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
    *map(_collector_option, flags()),
]


def recording_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags, and passes them to the command as `options`."""

    @functools.wraps(command)
    def with_options(
        duration: float | None,
        output: Path | None,
        force: bool,
        web: WebSettings | None,
        hz: int,
        unwind: str,
        max_overhead: float | None,
        **rest: Any,
    ) -> Any:
        chosen = {flag.name: rest.pop(flag.name) for flag in flags()}
        limit = None if chosen[HEAP.name] == "exact" else max_overhead
        settings = Settings(hz, unwind, limit, flags=chosen)
        return command(options=RunOptions(settings, duration, output, force, web), **rest)

    return functools.reduce(lambda inner, flag: flag(inner), _FLAGS[::-1], web_flags(with_options))
