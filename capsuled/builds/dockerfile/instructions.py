"""Splitting a Dockerfile into instructions, and an instruction into its arguments."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from capsule_client.wire.errors import InvalidParams

from .words import Expander, Mistake

MOST_INSTRUCTIONS = 5000
_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(.+?)\s*", re.IGNORECASE)
_OWN_FRONTEND = re.compile(r"(docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?")
_SHELL_WORD = re.compile(r"""(?:<<[ \t]*|[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*+")++|['"]""")
_HEREDOC = re.compile(r"\d*<<(-?)\s*([^<]+)")
_decode_list = msgspec.json.Decoder(list[object]).decode


class Heredoc(NamedTuple):
    # As it stands among the arguments, such as `<<-"END"`.
    marker: str
    name: str
    # As it was written, with any tabs.
    raw: str

    @property
    def content(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.raw) if "<<-" in self.marker else self.raw

    @property
    def is_expanded(self) -> bool:
        return not re.search(r"""['"]""", self.marker)


class Instruction(NamedTuple):
    """One instruction, with its continuation lines joined."""

    line: int
    # In capitals.
    name: str
    flags: list[str]
    rest: str
    heredocs: list[Heredoc]
    text: str
    escape: str

    def as_json(self) -> list[str] | None:
        """Return the arguments if they are written as a JSON list."""
        try:
            items = _decode_list(self.rest)
        except msgspec.MsgspecError, RecursionError:
            return None
        if not all(isinstance(item, str) for item in items):
            raise Mistake("a list in JSON may hold only strings")
        return [str(item) for item in items]

    def as_list(self) -> list[str]:
        """Return the arguments, whether they are a JSON list or have white space between them."""
        items = self.as_json()
        return self.rest.split() if items is None else items

    def as_words(self) -> list[str]:
        """Split the arguments at white space that is neither quoted nor escaped. The quotes and escapes stay."""
        escape = re.escape(self.escape)
        return re.findall(rf"""(?:{escape}.?|'[^']*'?|"(?:{escape}.?|[^"])*+"?|\S)++""", self.rest)

    def as_pairs(self) -> list[tuple[str, str]]:
        """Return the arguments of `NAME=VALUE ...`, or of the old form `NAME VALUE`."""
        words = self.as_words()
        if words and "=" not in words[0]:
            name, *value = self.rest.split(None, 1)
            if not value:
                raise Mistake(f"{self.name} needs NAME=VALUE")
            return [(name, value[0])]
        for word in words:
            if "=" not in word:
                raise Mistake(f"{word!r} is not NAME=VALUE; put quotes around a value with spaces")
        return [(name, value) for name, _, value in (word.partition("=") for word in words)]


@contextlib.contextmanager
def at_line(line: int) -> Iterator[None]:
    """Turn a `Mistake` in the block into an error for the caller that names a line."""
    try:
        yield
    except Mistake as error:
        raise InvalidParams(f"Dockerfile, line {line}: {error}") from None


def _read_directives(lines: list[str]) -> str:
    """Check the directives at the top, and return the escape character."""
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if not (found := _DIRECTIVE.fullmatch(line.strip())):
            break
        with at_line(number):
            if found[1].lower() == "escape" and (escape := found[2]) not in ("\\", "`"):
                raise Mistake("the escape character must be \\ or `")
            if found[1].lower() == "syntax" and not _OWN_FRONTEND.fullmatch(found[2].split()[0]):
                raise Mistake(f"the syntax {found[2]} is not supported, only that of docker/dockerfile")
    return escape


def _split_flags(text: str, escape: str) -> tuple[list[str], str]:
    """Take the leading `--flag` words, without their quotes and escapes, from an instruction's arguments."""
    mark = re.escape(escape)
    token = rf"""{mark}.?|'(?:{mark}.?|[^'])*+'?|"(?:{mark}.?|[^"])*+"?|\S"""
    flags = []
    while found := re.match(rf"(--(?:{token})*+)\s*", text):
        text = text[found.end() :]
        if found[1] == "--":
            break
        unquoted = (
            each[1:].removesuffix(each[0]) if each[0] in "'\"" else each for each in re.findall(token, found[1])
        )
        flags.append(re.sub(rf"{mark}(.?)", r"\1", "".join(unquoted)))
    return flags, text


def parse_instruction(text: str, line: int, escape: str) -> Instruction:
    """Parse one instruction that is on one line."""
    name, *rest = text.split(None, 1) or [""]
    flags, arguments = _split_flags("".join(rest).strip(), escape)
    return Instruction(line, name.upper(), flags, arguments.strip(), [], text.strip(), escape)


def _read_heredocs(instruction: Instruction, lines: Iterator[tuple[int, str]]) -> None:
    inner = instruction
    if instruction.name == "ONBUILD":
        inner = parse_instruction(instruction.rest, instruction.line, instruction.escape)
    if inner.name not in ("ADD", "COPY", "RUN") or "<<" not in inner.rest or inner.as_json() is not None:
        return
    words = _SHELL_WORD.findall(inner.rest)
    for word in [] if {"'", '"'} & set(words) else words:
        if (found := _HEREDOC.fullmatch(word)) and found[2] != "-":
            name = Expander().word(found[2].replace("$", "\\$"), {})
            content = []
            for _, line in lines:
                if (line.lstrip("\t") if found[1] else line) == name:
                    break
                content.append(f"{line}\n")
            else:
                raise Mistake(f"no line ends the here-document with {name}")
            instruction.heredocs.append(Heredoc(word, name, "".join(content)))


def _is_idle(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def parse_dockerfile(text: str) -> list[Instruction]:
    """Split a Dockerfile into its instructions. A byte order mark and Windows' line endings change nothing."""
    all_lines = re.split(r"\r*\n", text.removeprefix("\ufeff"))
    escape = _read_directives(all_lines)
    lines = enumerate(all_lines, 1)
    instructions: list[Instruction] = []
    for number, first in lines:
        if _is_idle(first):
            continue
        parts, line = [], first
        while (bare := line.rstrip(" \t")).endswith(escape) and not bare.endswith(escape * 2):
            parts.append(bare[:-1])
            line = next((later for _, later in lines if not _is_idle(later)), "")
        with at_line(number):
            if "\0" in (joined := "".join([*parts, line])) or len(instructions) == MOST_INSTRUCTIONS:
                raise Mistake(f"a Dockerfile has no NUL, and at most {MOST_INSTRUCTIONS:,} instructions")
            if joined.strip():
                instructions.append(parse_instruction(joined, number, escape))
                _read_heredocs(instructions[-1], lines)
    if not instructions:
        raise InvalidParams("the Dockerfile has no instructions")
    return instructions
