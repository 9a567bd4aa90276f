"""`ebpfprof system`."""

import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import click

from ebpfprof.cli.options import PATH
from ebpfprof.cli.recording_flags import RunOptions, recording_flags, require_recording_host
from ebpfprof.common.errors import UserError

DEFAULT_STORE = Path("system.ebpfprof")
_DEFAULTS = {"hz": 19, "heap": "off"}
_TENANT = re.compile(r"[\w!.*'()-]{1,150}", re.ASCII)


def _config(context: click.Context, _flag: click.Parameter, path: Path | None) -> None:
    if path is not None:
        from ebpfprof.cli.system_config import load

        context.meta["retention"], context.meta["rules"] = load(context, path)


def _url(_context: click.Context, _flag: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        url = urlsplit(text)
        plain = text.isascii() and text.isprintable() and not set(text) & set(" ?#")
        if plain and url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return text
    except ValueError:
        pass
    raise click.BadParameter("it is not a URL such as http://pyroscope:4040.")


def _tenant(_context: click.Context, _flag: click.Parameter, text: str | None) -> str | None:
    if text is not None and not _TENANT.fullmatch(text):
        raise click.BadParameter("a tenant has 1 to 150 letters, digits or !-_.*'() signs.")
    return text


@click.command("system")
@click.option("--cgroup", metavar="PATH", help="Profile only this cgroup2 subtree.")
@click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_config,
    help="A TOML file with defaults for these flags, retention, and rules for processes.",
)
@click.option("--push", metavar="URL", callback=_url, help="Send CPU profiles to this Pyroscope.")
@click.option(
    "--push-tenant", metavar="ID", callback=_tenant, help="Its tenant, if it has several."
)
@recording_flags
def command(
    cgroup: str | None, push: str | None, push_tenant: str | None, options: RunOptions
) -> None:
    """Profile every process, for as long as it runs. A restart goes on in the same file."""
    if push_tenant and not push:
        raise UserError("--push-tenant needs --push.", "Give the URL of Pyroscope too.")
    require_recording_host()
    from ebpfprof.capture.session.daemon import run_daemon
    from ebpfprof.capture.session.system import SystemTargets
    from ebpfprof.recording.retention import Retention
    from ebpfprof.server.process import Output
    from ebpfprof.server.settings import PushSettings

    meta = click.get_current_context().meta
    keep = Retention(**meta.get("retention", {}))
    path = options.path or DEFAULT_STORE
    pushing = PushSettings(push, push_tenant) if push else None
    output = Output(path, options.force, None, sys.stdout, retention=keep, push=pushing)
    system = SystemTargets(cgroup, meta.get("rules", []))
    run_daemon(system, options.settings, output, options.web, options.duration_s)


for _flag in command.params:
    if isinstance(_flag, click.Option):
        _flag.default = _DEFAULTS.get(_flag.name or "", _flag.default)
        if _flag.name == "output":
            _flag.help = f"The store, which a restart goes on with.  [default: {DEFAULT_STORE}]"
        elif _flag.name == "duration":
            _flag.help = "Stop after 30, 30s, 5m or 1h.  [default: at Ctrl-C or SIGTERM]"
