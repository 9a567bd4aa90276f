"""Finds the program that a command starts through scripts and wrappers, such as env and sh -c.

Probes are set in that program's file in advance, and would corrupt it if it were then rewritten in
place. So a shell script is seen through only if it runs nothing else that could do that.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from string import Template

from ebpfprof.common.files import read_head
from ebpfprof.common.runtimes import all_runtimes

_MAX_DEPTH = 8
_MAX_SCRIPT = 16384
_WRAPPERS = re.compile(r"env|nice|ionice|chrt|taskset|numactl|nohup|setsid|stdbuf|timeout|time")
_SHELLS = re.compile(r"(ba|da|a|z)?sh")
_BEFORE_A_COMMAND = re.compile(r"if|then|elif|else|while|until|do|exec|command|time|export|[!{]")
_HARMLESS = re.compile(
    r"fi|done|for|[}\[:]|\[\[|test|true|false|set|unset|shift|exit|wait|umask|ulimit"
    r"|echo|printf|pwd|dirname|basename|readlink|realpath|mkdir|date|sleep"
)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_SUBSTITUTED = re.compile(r"\$\((?=([^)]*))|`([^`]*)`?")
_SEPARATORS = ";&|()\n"


class Launch:
    """`program` is the path of the executable, and `variables` are its environment."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """`command[0]` is a path."""
        self.program, *arguments = command
        self.variables, self._folder = dict(variables), ""
        self._texts = list(command)
        for _ in range(_MAX_DEPTH):
            inner = self._started_by(arguments)
            if not inner or not (found := self._find(inner[0])):
                break
            self.program, *arguments = found, *inner[1:]
            self._texts += inner

    @property
    def settings(self) -> str:
        """All text that may reach the program as an argument or a variable, parted by NULs."""
        variables = (f"{name}={value}" for name, value in self.variables.items())
        return "\0".join([*self._texts, *variables])

    def _started_by(self, arguments: list[str]) -> list[str]:
        name, head = os.path.basename(self.program), text_of(self.program, 256)
        for runtime in all_runtimes().values():
            if pattern := runtime.launchers.get(name):
                return sorted(map(str, Path(self.program).resolve().parent.glob(pattern)))[-1:]
        if head.startswith("#!"):
            return [*head[2:].partition("\n")[0].split(), self.program, *arguments]
        if _SHELLS.fullmatch(name):
            return self._only_command(self._shell_input(arguments))
        return self._after_options(arguments) if _WRAPPERS.fullmatch(name) else []

    def _after_options(self, arguments: list[str]) -> list[str]:
        for at, (before, word) in enumerate(pairwise(["", *arguments])):
            is_value = word[:1].isdigit() or (before.startswith("-") and "/" not in word)
            is_option = word.startswith("-") or (is_value and not self._find(word))
            if not (self._assigns(word) or is_option):
                return arguments[at:]
        return []

    def _find(self, word: str) -> str | None:
        path = os.path.join(self._folder, word) if "/" in word else word
        return shutil.which(path, path=self.variables.get("PATH"))

    def _assigns(self, word: str) -> bool:
        if assignment := _ASSIGNMENT.fullmatch(word):
            self.variables[assignment[1]] = assignment[2][:_MAX_SCRIPT]
        return bool(assignment)

    def _shell_input(self, arguments: list[str]) -> str:
        inline = False
        for word in arguments:
            if not word.startswith("-"):
                return word if inline else text_of(os.path.join(self._folder, word), _MAX_SCRIPT)
            inline |= bool(re.fullmatch(r"-\w*c\w*", word))
        return ""

    def _only_command(self, script: str) -> list[str]:
        """The script's one command that is not harmless, or nothing if there are more."""
        inner = _substituted_programs(script)
        if len(os.fsencode(script)) >= _MAX_SCRIPT or not all(map(_HARMLESS.fullmatch, inner)):
            return []
        found = []
        try:
            for words in self._commands(script):
                if words[0] == "cd":
                    self._folder = os.path.join(self._folder, *words[1:2])
                elif not _HARMLESS.fullmatch(words[0]):
                    found.append(words)
        except ValueError:  # A quotation is not closed.
            return []
        return found[0] if len(found) == 1 else []

    def _commands(self, script: str) -> Iterator[list[str]]:
        # shlex would take the end of the line along with a comment, and split 2>&1 in two.
        script = re.sub(r"(?m)(^|[ \t])#.*|\\\n|[<>]&", " ", script)
        tokens = shlex.shlex(f"{script}\n", posix=True, punctuation_chars=_SEPARATORS)
        tokens.whitespace, tokens.whitespace_split, tokens.commenters = " \t", True, ""
        words: list[str] = []
        for token in tokens:
            word = Template(token).safe_substitute(self.variables)
            if token and not token.strip(_SEPARATORS):
                yield from [words] if words else []
                words = []
            elif words or not (self._assigns(word) or _BEFORE_A_COMMAND.fullmatch(word)):
                words.append(word)


def _substituted_programs(script: str) -> Iterator[str]:
    """shlex does not look for commands within quotation marks."""
    for texts in _SUBSTITUTED.findall(script):
        for command in re.split(r"[;|\n]|(?<![<>])&", "".join(texts)):
            yield from command.split()[:1]


def text_of(path: str, limit: int = 4096) -> str:
    return os.fsdecode(read_head(path, limit)).partition("\0")[0]
