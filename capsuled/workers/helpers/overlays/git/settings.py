"""Reading a git config file well enough to tell which of its settings can make git run a program."""

import os
import re
from typing import NamedTuple

HEADER = re.compile(r'\[([\w.-]+)(?: +"([^"\\]*)")?\]', re.ASCII)
ASSIGNMENT = re.compile(r"([\w-]+)[ \t]*=[ \t]*(.*)", re.ASCII)
# No escape, quote or control character, so that git reads the line as we do, and no `helper::` before an address.
PLAIN_VALUE = re.compile(r'(?!.*::|-)[^\0-\x1f\\"]*')
# What everyday commands write. Any other setting may name a program, now or in a later git.
HARMLESS = re.compile(
    r"""
    core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|autocrlf|eol|symlinks|precomposeunicode)
    | core\.sparsecheckout(cone)? | index\.sparse | extensions\.(objectformat|refstorage)
    | (user|author|committer)\.(name|email) | init\.defaultbranch | pull\.(rebase|ff) | push\.(default|autosetupremote)
    | branch\.(remote|pushremote|merge|rebase|description|vscode-merge-base)
    | remote\.(url|pushurl|fetch|push|tagopt|prune|gh-resolved) | submodule\.(url|active)
    | lfs\.repositoryformatversion
    """,
    re.VERBOSE,
)
INNER_PATH = re.compile(r"(?:\.\./)+\w[\w.-]*(?:/\w[\w.-]*)*")
LOGINS = re.compile(rb"(?im)(?:(?<=https://)|(?<=http://))[^/\s]*@|^[ \t]*extraheader[ \t]*=.*\n?")


class Setting(NamedTuple):
    """One line, with the section that it is in. A line that is not understood has no name."""

    section: str
    subsection: str
    name: str
    value: str

    @property
    def key(self) -> str:
        return f"{self.section}.{self.name}"

    @property
    def is_harmless(self) -> bool:
        return bool(HARMLESS.fullmatch(self.key) and PLAIN_VALUE.fullmatch(self.value))


def parse_settings(data: bytes | None) -> list[Setting]:
    settings = []
    section = subsection = ""
    # A line that ends in a backslash takes in the next, which makes it one that is never harmless.
    lines = re.split(r"(?<!\\)\n", os.fsdecode(data or b"").replace("\r\n", "\n"))
    for line in (each.strip(" \t") for each in lines):
        if header := HEADER.fullmatch(line):
            section = header[1].lower()
            subsection = header[2] or ""
        elif assignment := ASSIGNMENT.fullmatch(line):
            settings.append(Setting(section, subsection, assignment[1].lower(), assignment[2]))
        elif line and (line[0] not in "#;" or "\n" in line):
            settings.append(Setting(section, subsection, "", line))
            section = "?" if "[" in line else section
    return settings


def changes_a_program(old: bytes | None, new: bytes | None, depth: int = 0) -> bool:
    """Say whether two config files differ in more than harmless settings. The order of the others counts.

    A submodule's may name its checkout by a path that goes up at most `depth` folders.
    """

    def is_harmless(setting: Setting) -> bool:
        inner = setting.key == "core.worktree" and INNER_PATH.fullmatch(setting.value)
        return setting.is_harmless or bool(inner and setting.value.count("../") <= depth)

    before, after = ([each for each in parse_settings(data) if not is_harmless(each)] for data in (old, new))
    return before != after


def without_logins(data: bytes) -> bytes:
    """Take the passwords and tokens out of a config file: those in addresses, and in headers."""
    return LOGINS.sub(b"", data)
