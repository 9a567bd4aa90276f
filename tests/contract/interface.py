"""What outside scripts rely on. `python -m tests.contract.interface` pins what is new."""

import json
import os
import re
import urllib.request
from pathlib import Path

import click

from ebpfprof.cli.main import commands
from ebpfprof.server.settings import WebSettings, bind
from ebpfprof.server.state import ServerState
from ebpfprof.server.wsgi import create_app
from tests import profiling
from tests.unit.server.client import serving

RECORDING = Path(__file__).with_name("format-1.db")
RELEASED = Path(__file__).with_name("released.json")


def flags():
    context = click.Context(commands)
    for name in commands.list_commands(context):
        if command := commands.get_command(context, name):
            options = [p for p in command.params if isinstance(p, click.Option)]
            yield from (name, *(f"{name} {flag}" for option in options for flag in option.opts))


def routes():
    listener = bind(WebSettings("127.0.0.1:0"))
    with listener.socket:
        app = create_app(ServerState(listener, RECORDING, None), os.getuid())
    return [rule.rule for rule in app.url_map.iter_rules()]


def metrics():
    with serving(RECORDING) as listener, urllib.request.urlopen(listener.url + "metrics") as reply:
        return re.findall(r"(?m)^# TYPE (\S+ \S+)", reply.read().decode())


def json_keys():
    def paths(value, path):
        if isinstance(value, list):
            for item in value:
                yield from paths(item, path)
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from (f"{path}.{key}", *paths(item, f"{path}.{key}"))

    return paths(profiling.Profile(RECORDING).report, "")


PARTS = {part.__name__: part for part in (flags, routes, metrics, json_keys)}

if __name__ == "__main__":
    pinned = json.loads(RELEASED.read_text())
    merged = {name: sorted({*pinned.get(name, ()), *part()}) for name, part in PARTS.items()}
    RELEASED.write_text(json.dumps(merged, indent=1) + "\n")
