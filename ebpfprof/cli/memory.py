"""`ebpfprof memory`."""

import json
import sys

import click

from ebpfprof.cli.options import json_flag


@click.command("memory")
@click.argument("pids", metavar="PID...", type=click.IntRange(min=1), nargs=-1, required=True)
@json_flag
def command(pids: tuple[int, ...], as_json: bool) -> None:
    """Say what the memory of running processes holds now. It sets no probe."""
    import msgspec

    from ebpfprof.analysis.memory.contents import contents
    from ebpfprof.capture.session.inspection import inspect
    from ebpfprof.capture.sink import as_text
    from ebpfprof.output.report import layout
    from ebpfprof.output.report.memory import headline, memory_blocks

    found = [contents(pid, as_text(name), snapshot) for pid, name, snapshot in inspect(pids)]
    if as_json:
        print(json.dumps({"memory": msgspec.to_builtins(found)}, indent=2))
        return
    lines: list[layout.Line] = []
    for memory in found:
        lines += [[], headline(memory)]
        blocks = memory_blocks(memory, layout.width_of(sys.stdout) - layout.MARGIN)
        lines += [line for block in blocks.items() for line in layout.with_margin(*block)]
    layout.show(lines[1:], sys.stdout)
