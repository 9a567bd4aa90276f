"""`ebpfprof serve`"""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import click

from ebpfprof.cli.options import PATH
from ebpfprof.cli.web_flags import server_flags
from ebpfprof.server.settings import WebSettings, bind


@click.command("serve")
@click.argument("file", type=PATH)
@click.option("--baseline", type=PATH, metavar="FILE", help="Compare with this recording.")
@server_flags
def command(file: Path, baseline: Path | None, web: WebSettings) -> None:
    """Open a recording in the dashboard."""
    from ebpfprof.common.privileges import sudo_caller
    from ebpfprof.common.text import printable
    from ebpfprof.output.relabel import improve_names
    from ebpfprof.recording.reader import Recording
    from ebpfprof.server.http import HttpServer
    from ebpfprof.server.state import ServerState

    with ExitStack() as cleanup:
        shown = cleanup.enter_context(Recording.open(file))
        other = cleanup.enter_context(Recording.open(baseline)) if baseline else None
        listener = bind(web)
        cleanup.callback(listener.close)
        for recording in filter(None, (shown, other)):
            improve_names(recording)
        caller = sudo_caller()
        server = HttpServer(
            ServerState(listener, shown, other), caller.uid if caller else os.geteuid()
        )
        server.load()

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            server.start()
            click.echo(f"Serving {printable(str(file))} at {listener.url} until Ctrl-C", err=True)
            while True:
                signal.pause()
        except KeyboardInterrupt:
            server.stop()
