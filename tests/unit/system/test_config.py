import click
import pytest

from ebpfprof.capture.collectors.rules import ruling
from ebpfprof.cli import system
from ebpfprof.common.errors import UserError
from ebpfprof.recording.retention import Retention
from tests import needs

TEXT = """\
hz = 49  # café
max_overhead = 0.5
gc = false
output = "data/store"

[retention]
age = "2d"
size = "1.5 GiB"

[[process]]
unit = "web-*.service"
heap = true
gc = true

[[process]]
name = "nginx"
heap = false
"""


@pytest.fixture
def parse(tmp_path):
    def parse(text, *flags):
        path = tmp_path / "my.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        context = system.command.make_context("system", [*flags, "--config", str(path)])
        return context.params, context.meta["retention"], context.meta["rules"]

    return parse


def test_the_file_gives_defaults_and_flags_win(parse, tmp_path):
    flags, retention, _ = parse(TEXT)
    assert (flags["hz"], flags["max_overhead"], flags["gc"]) == (49, 0.005, False)
    assert (flags["heap"], flags["output"]) == ("off", tmp_path / "data/store")
    assert retention == {"age": 172_800, "size": 3 << 29}
    assert parse(TEXT, "--hz", "7")[0]["hz"] == 7
    assert parse("gc = true", "--no-gc")[0]["gc"] is False


def test_the_last_matching_rule_decides(parse):
    rules = parse(TEXT)[2]
    web = {"unit": "web-1.service", "name": "java"}
    assert ruling(rules, "heap", web) is True
    assert ruling(rules, "heap", web | {"name": "nginx"}) is False
    assert ruling(rules, "gc", web | {"name": "nginx"}) is True
    assert ruling(rules, "heap", {"name": "java"}) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(parse, encoding):
    assert parse(TEXT.replace("\n", "\r\n").encode(encoding)) == parse(TEXT)


def test_the_shipped_file_holds_the_defaults(parse):
    flags, retention, rules = parse((needs.REPOSITORY / "deploy/ebpfprof.toml").read_text())
    assert (flags, Retention(**retention), rules) == (parse("")[0], Retention(), [])
    assert (flags["hz"], flags["heap"], flags["gc"]) == (19, "off", True)


@pytest.mark.parametrize(
    ("text", "key", "hint"),
    [
        ("max-overhed = 1", "`max-overhed`", "`max_overhead`"),
        ("[retension]", "`retension`", "`retention`"),
        ("[[process]]\ngc = true\n[[process]]\nhepa = true", "`process[1].hepa`", "`heap`"),
        ('heap = "samples"', "`heap`", "`sampled`"),
        ('hz = "fast"', "`hz`", "expected integer"),
        ("hz = 0", "`hz`", "range"),
        ("max_overhead = 400", "`max_overhead`", "percentage"),
        ('push = "pyroscope:4040"', "`push`", "http://"),
        ('push_tenant = "a b"', "`push_tenant`", "letters"),
        ('[retention]\nage = "7 weeks"', "`retention.age`", '"7d"'),
        ('[retention]\nsize = "500"', "`retention.size`", '"500 MB"'),
        ('[[process]]\nname = "x"', "`process[0]`", "`heap`, `gc`, `off_cpu` or `locks`"),
        ("[process]\nheap = true", "`process`", "expected array"),
        ("hz = ", "line 1", "not valid TOML"),
        (b'cgroup = "caf\xe9"', "a value", "UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(parse, text, key, hint):
    with pytest.raises(UserError) as caught:
        parse(text + "\n" if isinstance(text, str) else text)
    assert "my.toml" in caught.value.cause and key in caught.value.cause
    assert hint in str(caught.value)


def test_a_bad_url_does_not_show_its_password():
    with pytest.raises(click.BadParameter) as caught:
        system.command.make_context("system", ["--push", "http://me:secret@localhost:port"])
    assert "secret" not in caught.value.format_message()
