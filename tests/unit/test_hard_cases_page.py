"""docs/hard-cases.md names tests that exist."""

import ast
import re

from tests import needs

PAGE = needs.REPOSITORY / "docs/hard-cases.md"
LINK = re.compile(r"\[`(\w+)`\]\(([^)]+)\)(\\\*)?")


def test_every_case_names_tests_that_exist_and_marks_the_long_ones():
    rows = [row for row in PAGE.read_text().splitlines() if re.match(r"\| (?!Input \|)", row)]
    assert rows and all(map(LINK.search, rows))
    for words, path, star in LINK.findall("".join(rows)):
        found = [
            node
            for node in ast.parse((PAGE.parent / path).read_text()).body
            if isinstance(node, ast.FunctionDef) and node.name.startswith(f"test_{words}")
        ]
        assert len(found) == 1, f"{path} has {len(found)} tests that start with test_{words}"
        assert bool(star) == ("pytest.mark.long" in map(ast.unparse, found[0].decorator_list)), (
            words
        )
