"""The manual's links lead somewhere, and its flags and samples are the product's."""

import re
import shlex

import click

from ebpfprof.cli import system, system_config
from ebpfprof.cli.main import commands
from ebpfprof.common.allocators.declaration import read_declaration
from tests.needs import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = {page: page.read_text() for page in (REPOSITORY / "README.md", *DOCS.glob("*.md"))}
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")


def samples(page, language):
    found = [text for marked, text in FENCED.findall(PAGES[DOCS / page]) if marked == language]
    assert found
    return found


def links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", FENCED.sub("", PAGES[page])):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", FENCED.sub("", PAGES[page]))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(DOCS.glob("*.md")) - dict(links(REPOSITORY / "README.md")).keys() == set()


def test_commands_have_the_flags_that_they_are_shown_with():
    context, shown = click.Context(commands), 0
    for text in PAGES.values():
        for name, rest in re.findall(r"(?<![.\w])ebpfprof ([a-z]+) ([^`|&#'\n]*)", text):
            if command := commands.get_command(context, name):
                known = {
                    flag for param in command.params for flag in param.opts + param.secondary_opts
                }
                ours = shlex.split(re.sub(r"[\[\]]", "", rest.partition("-- ")[0]))
                assert {word for word in ours if word.startswith("-")} <= known, (name, rest)
                shown += 1
    assert shown > 30


def test_the_toml_samples_are_accepted(tmp_path):
    path = tmp_path / "sample.toml"
    path.write_text(*samples("pools.md", "toml"))
    assert len(read_declaration(path).functions) == 3
    path.write_text(*samples("system.md", "toml"))
    retention, rules = system_config.load(click.Context(system.command), path)
    assert retention and rules


def test_the_samples_of_a_runtime_can_be_imported():
    defined = {}
    for sample in samples("adding-a-runtime.md", "python"):
        exec(sample, defined)
    assert defined["RUNTIME"].signature.marks and defined["OBSERVER"](None, None).search().functions
