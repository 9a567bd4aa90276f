import io
import json

import msgspec
import pytest

from ebpfprof.common import text
from ebpfprof.common.symbols import NameSource
from ebpfprof.output.report import Report, layout
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.output.report.sections import SECTIONS
from ebpfprof.output.report.table import Column, Table
from ebpfprof.recording.facts import Notice
from ebpfprof.recording.model import ModuleKind, Readings, Unmeasured, UnwindStatus
from ebpfprof.recording.reader import Recording
from tests import synthetic
from tests.synthetic import HOSTILE_NAMES, SECOND, Frame, Sample, ebpfprof


@pytest.fixture
def proxy(tmp_path):
    send, unnamed = Frame("send", "libc.so.6"), Frame("app+0xe1310", named=False)
    samples = [
        *[Sample(["main", "stream", send, "sys_sendto_[k]", "tcp_sendmsg_[k]"])] * 104,
        *[Sample(["main", "stream", unnamed], tid=101, thread="worker")] * 60,
        *[Sample("main;walk;walk;walk")] * 30,
        *[Sample("walk", ending=UnwindStatus.NO_UNWIND_INFO)] * 2,
        Sample(Unmeasured.LOST, 40_000_000),
    ]
    extra = [
        Readings(SECOND, 0, {"lost.cpu": 4, "overhead.cpu": 0.01}),
        Readings(2 * SECOND, 0, {"overhead.cpu": 0.03}),
        Notice("The rate was lowered.").record("rate"),
    ]
    sources = {"app": NameSource.DYNSYM}
    return synthetic.write(tmp_path / "r", samples, duration=4, extra=extra, sources=sources)


def test_the_answer_comes_first_and_then_what_to_distrust(proxy, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    status, out, _ = ebpfprof("report", proxy)
    assert status == 0
    assert out.splitlines()[:10] == [
        "app 100   4.00 s   0.50 cores: kernel 52%  app 46%",
        "196 samples, 4 lost | 99% complete | 69% named | overhead 2.0%",
        "",
        "CPU    TOTAL   SELF",
        "         52%     0%  send [kernel 52%] <- stream <- main",
        "         30%    30%  app+0xe1310 <- stream <- main",
        "         16%    16%  walk <- main",
        "        2.0%   2.0%  [lost]",
        "",
        "       Hottest path, 52%: main > stream > send",
    ]
    words = " ".join(out.split())
    assert "The rate was lowered." in words
    assert "2 stacks (1.0%) [truncated] in code without unwind tables. Build it with" in words
    assert "app is stripped, so 30% of the CPU time has no function name. Install" in words


def test_a_run_that_was_killed_before_its_names_does_not_blame_the_binary(tmp_path):
    samples = [Sample([Frame(None)])] * 10
    _, out, _ = ebpfprof("report", synthetic.write(tmp_path / "r", samples, finished=False))
    assert "no name in app had been read" in " ".join(out.split()) and "stripped" not in out


@pytest.mark.parametrize(
    ("finished", "reason"), [(False, "been read yet"), (True, "does not list")]
)
def test_a_kernel_that_gave_names_is_not_said_to_hide_them(tmp_path, finished, reason):
    unnamed = Frame(None, "kernel", ModuleKind.KERNEL)
    samples = [Sample(["main", "read_[k]"]), Sample(["main", unnamed])]
    _, out, _ = ebpfprof("report", synthetic.write(tmp_path / "r", samples, finished=finished))
    assert reason in " ".join(out.split()) and "hides" not in out


def test_json_has_the_promised_keys(proxy):
    document = json.loads(ebpfprof("report", proxy, "--json")[1])
    assert document["duration_s"] == 4.0
    promised = {"samples": 196, "complete": 194, "truncated": {"no_unwind_info": 2}, "lost": 4}
    assert document["cpu"].items() >= promised.items()
    assert document["heap"] == {"allocator": None, "mode": "off"}
    assert document["leaks"] == document["runtimes"] == document["gc"] == []
    [finding] = document["findings"]
    sentence = "52% of the CPU time is in the kernel, entered from send, called from stream."
    assert (finding["text"], finding["profile"], finding["function"]) == (sentence, "cpu", "send")


def test_tables(proxy):
    rows = json.loads(ebpfprof("report", proxy, "--table", "threads", "--json")[1])["threads"]
    assert [(row["tid"], row["cpu_ns"], row["samples"]) for row in rows] == [
        (100, 1_400_000_000, 136),
        (101, 600_000_000, 60),
    ]
    last = ebpfprof("report", proxy, "--table", "threads")[1].splitlines()[-1]
    assert last.split() == ["total", "2.00", "s", "100%", "196"]
    status, _, err = ebpfprof("report", proxy, "--table", "frees")
    assert status == 1
    assert "--heap" in err


@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_wide_table_keeps_its_names_and_every_figure(width):
    figures = [Column(f"c{n}", f"FIGURE {n}", "count") for n in range(12)]
    names = [Column("tid", "TID", "id"), Column("thread", "THREAD", "name")]
    table = Table(names + figures, [[4121, "compaction-worker-11", *range(100, 112)]])
    lines = ["".join(span.text for span in line) for line in table.lines(width)]
    rows = [line.split() for line in lines[1::3]]
    assert max(map(len, lines)) <= width
    assert all(row[:2] == ["4121", "compaction-worker-11"] for row in rows)
    assert [int(figure) for row in rows for figure in row[2:]] == list(range(100, 112))
    assert (len(rows) == 1) == (width == 200)


def test_an_idle_target(tmp_path):
    status, out, _ = ebpfprof("report", synthetic.write(tmp_path / "r", []))
    assert status == 0
    assert "No CPU samples" in out


@pytest.mark.parametrize("width", [50, 80, 200])
@pytest.mark.parametrize("flags", [[], ["--table", "threads"]])
def test_hostile_and_long_names_stay_text_and_fit(tmp_path, monkeypatch, width, flags):
    names = [*HOSTILE_NAMES, "std::vector<" * 40, "漢字" * 60]
    samples = [
        Sample([name, "caller" * 9, Frame(name, name, named=False)], process=name, pid=pid)
        for pid, name in enumerate(names, 1)
    ]
    notice = Notice(HOSTILE_NAMES[3]).record("")
    monkeypatch.setenv("COLUMNS", str(width))
    out = ebpfprof("report", synthetic.write(tmp_path / "r", samples, extra=[notice]), *flags)[1]
    assert "semi;col" in out
    for line in out.split("\n"):
        assert line.isprintable()
        assert layout.cells(line) <= width


def test_colour_only_on_a_terminal(proxy, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def is_coloured(stream):
        with Recording.open(proxy) as recording:
            Report(recording).show(stream)
        return "\x1b[" in stream.getvalue()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert is_coloured(Terminal())
    assert not is_coloured(io.StringIO())
    monkeypatch.setenv("NO_COLOR", "1")
    assert not is_coloured(Terminal())


def test_a_new_section_reaches_every_output(proxy, monkeypatch):
    class Naps(Section):
        title = "NAPS"

        def lines(self, width):
            return layout.paragraph("one nap", width)

        def json_keys(self):
            return msgspec.defstruct("NapKeys", ["naps"])(7)

        def findings(self):
            return [Finding("It naps.", "offcpu", severity=Severity.PROBLEM)]

    monkeypatch.setattr("ebpfprof.output.report.SECTIONS", [*SECTIONS, Naps])
    assert "\nNAPS   one nap\n" in ebpfprof("report", proxy)[1]
    document = json.loads(ebpfprof("report", proxy, "--json")[1])
    assert (document["naps"], document["findings"][0]["text"]) == (7, "It naps.")


def test_numbers_in_words():
    durations = [0, 999, 999_600, 238e6, 10e9, 601e9, 7500e9]
    assert list(map(text.duration, durations)) == [
        *("0 ns", "999 ns", "1.00 ms", "238 ms", "10.0 s", "10 min 01 s", "2 h 05 min")
    ]
    assert list(map(text.size, [12, 115_000, -8e6])) == ["12 B", "115 KB", "-8.00 MB"]
    shares = [0, 1e-5, 0.012, 0.52, 0.99999, 1]
    assert list(map(text.percent, shares)) == ["0%", "<0.1%", "1.2%", "52%", "99.9%", "100%"]
    assert list(map(text.parse_duration, ["30", "1.5s", "5m", "1h"])) == [30, 1.5, 300, 3600]
    for wrong in ("", "-1", "nan", "5 weeks", "9" * 400):
        with pytest.raises(ValueError, match="not a duration"):
            text.parse_duration(wrong)
