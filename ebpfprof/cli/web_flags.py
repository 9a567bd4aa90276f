"""The flags of every command that serves the dashboard."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ebpfprof.cli.options import PATH
from ebpfprof.common.errors import UserError
from ebpfprof.server.settings import DEFAULT_HOST, DEFAULT_PORT, WebSettings

MOST_METRICS_FUNCTIONS = 1000


def server_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the server's flags, and pass them to the command as `web: WebSettings`."""

    @click.option(
        "--listen",
        metavar="HOST:PORT",
        help=f"Serve here.  [default: {DEFAULT_HOST}:{DEFAULT_PORT}, or the next free port]",
    )
    @click.option(
        "--token-file",
        type=PATH,
        metavar="FILE",
        help="Let in whoever has the bearer token in this file.",
    )
    @click.option(
        "--metrics-functions",
        type=click.IntRange(0, MOST_METRICS_FUNCTIONS),
        default=0,
        metavar="N",
        help="Name the N hottest functions in /metrics, which anyone may read.",
    )
    @functools.wraps(command)
    def with_settings(
        *args: Any, listen: str | None, token_file: Path | None, metrics_functions: int, **rest: Any
    ) -> Any:
        return command(*args, web=WebSettings(listen, token_file, metrics_functions), **rest)

    return with_settings


def web_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `server_flags` and `--no-web`, and pass them as `web: WebSettings | None`."""

    @server_flags
    @click.option("--no-web", is_flag=True, help="Serve neither the dashboard nor /metrics.")
    @functools.wraps(command)
    def unless_off(*args: Any, web: WebSettings, no_web: bool, **rest: Any) -> Any:
        if no_web and web != WebSettings():
            raise UserError(
                "--no-web contradicts --listen, --token-file and --metrics-functions.",
                "Leave out one or the other.",
            )
        return command(*args, web=None if no_web else web, **rest)

    return unless_off
