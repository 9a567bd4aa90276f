import subprocess
import sys

from ebpfprof.output.report.table import Column, Table
from tests.contract.interface import RECORDING

UNWATCHED_RUN = """
import sys
from ebpfprof.output.report import Report
from ebpfprof.recording.reader import Recording
from ebpfprof.server import http, settings, state

recording = Recording.open(sys.argv[1])
listener = settings.bind(settings.WebSettings("127.0.0.1:0"))
server = http.HttpServer(state.ServerState(listener, recording), 0)
server.start()
Report(recording).lines(120)
server.stop()
print(*sys.modules)
"""
LATE_IMPORTS = """
import io, sys
from ebpfprof.output.report import layout, rich_text
from ebpfprof.output.report.table import Column, Table

sys.addaudithook(lambda event, args: event == "import" and print(args[0]))
before = set(sys.modules)
table = Table([Column("name", "NAME", "name"), Column("n", "N", "count")], [["漢字" * 60, 1]])
layout.show(table.lines(40), io.StringIO())
print(*set(sys.modules) - before, end="")
"""


def test_names_are_not_read_as_markup_or_emoji():
    names = ["[bold]x[/bold]", "[/]", ":smile:", "a\\[b]", "tab\there\x07"]
    lines = Table([Column("name", "[red]", "name")], [[name] for name in names]).lines(80)
    assert [span.text for [span] in lines] == ["[red]", *names[:-1], "tab\\there\\x07"]


def test_figures_are_never_shortened():
    columns = [Column("a", "A", "name"), Column("b", "B", "name"), Column("n", "N", "count")]
    [_, [row]] = Table(columns, [["abcdefghij" * 5, "klmnopqrst" * 5, 10**12]]).lines(20)
    assert row.text == "ab..ij  kl..st  1,000,000,000,000"


def test_rendering_imports_nothing_beyond_rich_text():
    """The report is rendered without root, perhaps from an installation that only root can read."""
    assert subprocess.check_output([sys.executable, "-c", LATE_IMPORTS], text=True) == ""


def test_a_run_that_nobody_watches_imports_no_server_and_no_console():
    """They would be a tenth of the CPU time of a short run."""
    loaded = subprocess.check_output([sys.executable, "-c", UNWATCHED_RUN, RECORDING], text=True)
    assert "ebpfprof.output.report.table" in loaded.split()
    assert not {"flask", "waitress", "rich.console", "ebpfprof.analysis.diff"} & {*loaded.split()}
