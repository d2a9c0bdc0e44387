"""Expanding variables, quotes and escapes in an instruction's words."""

import fnmatch
import glob
import re
from collections.abc import Mapping
from typing import NamedTuple

# All that the variables of one Dockerfile may expand to. A few lines could otherwise double a value for ever.
MOST_EXPANDED = 32 * 1024 * 1024
LONGEST_MATCHED = 4096
DEEPEST = 32
_NAME = re.compile(r"\d+|[@*#?$!-]|\w*")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?|\}")


class Mistake(Exception):
    """Something is wrong in an instruction. Whoever knows its line adds that."""


class Piece(NamedTuple):
    text: str
    # Whether white space in it is part of a word.
    is_quoted: bool


def _matcher(pattern: str, value: str) -> re.Pattern[str]:
    """Compile a shell pattern of `*` and `?`, in which a backslash makes the next character plain."""
    if len(value) > LONGEST_MATCHED:
        raise Mistake(f"a pattern is matched against at most {LONGEST_MATCHED:,} characters")
    parts = re.findall(r"\\?.", pattern, re.DOTALL)
    return re.compile(fnmatch.translate("".join(each if each in "*?" else glob.escape(each[-1]) for each in parts)))


def _trim(value: str, operator: str, pattern: str) -> str:
    """Take the shortest or, if the operator is doubled, the longest match from a value's start or end."""
    matcher = _matcher(pattern, value)
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        if operator[0] == "#" and matcher.match(value[:length]):
            return value[length:]
        if operator[0] == "%" and matcher.match(value, len(value) - length):
            return value[: len(value) - length]
    return value


def _replace(value: str, pattern: str, new: str, *, everywhere: bool) -> str:
    matcher, begins = _matcher(pattern, value), _matcher(f"{pattern}*", value)
    done, start = "", 0
    while start < len(value):
        ends = range(len(value), start, -1) if begins.match(value, start) else ()
        end = next((each for each in ends if matcher.match(value, start, each)), None)
        done += value[start] if end is None else new
        start = end or start + 1
        if end and not everywhere:
            break
    return done + value[start:]


class Expander:
    """Expands the words of one Dockerfile."""

    def __init__(self, escape: str = "\\") -> None:
        self._escape = escape
        self._room = MOST_EXPANDED

    def _pieces(self, text: str, variables: Mapping[str, str], *, has_quotes: bool = True) -> list[Piece]:
        self._text, self._at, self._depth = text, 0, 0
        self._variables = variables
        self._has_quotes = has_quotes
        return self._until("")

    def word(self, text: str, variables: Mapping[str, str]) -> str:
        return "".join(piece.text for piece in self._pieces(text, variables))

    def document(self, text: str, variables: Mapping[str, str]) -> str:
        """Expand a here-document, in which quotes are plain characters."""
        return "".join(piece.text for piece in self._pieces(text, variables, has_quotes=False))

    def words(self, text: str, variables: Mapping[str, str]) -> list[str]:
        """Expand a text, and split it at the white space that is not quoted."""
        words = [""]
        for piece in self._pieces(text, variables):
            first, *others = [piece.text] if piece.is_quoted else re.split(r"\s+", piece.text)
            words[-1] += first
            words += others
        return list(filter(None, words))

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _until(self, stop: str, *, keeps_escapes: bool = False) -> list[Piece]:
        pieces = []
        while (character := self._take()) != stop:
            if not character:
                raise Mistake(f"a `${{` lacks its `{stop}`")
            if character == "$":
                pieces.append(Piece(self._variable(), False))
            elif character == "'" and self._has_quotes:
                pieces.append(Piece(self._single_quoted(keeps_escapes), True))
            elif character == '"' and self._has_quotes:
                pieces.append(Piece(self._double_quoted(keeps_escapes), True))
            elif character == self._escape:
                pieces.append(Piece(self._escaped(keeps_escapes), True))
            else:
                pieces.append(Piece(character, False))
        return pieces

    def _escaped(self, keeps_escapes: bool) -> str:
        character = self._take()
        self._at = min(self._at, len(self._text))
        return "\\" * (keeps_escapes and bool(character)) + character

    def _single_quoted(self, keeps_escapes: bool) -> str:
        end = self._text.find("'", self._at)
        if end < 0:
            raise Mistake("a single quote is never closed")
        text, self._at = self._text[self._at : end], end + 1
        return text.replace("\\", "\\\\") if keeps_escapes else text

    def _double_quoted(self, keeps_escapes: bool) -> str:
        parts = []
        while (character := self._take()) != '"':
            if not character:
                raise Mistake("a double quote is never closed")
            if character == "$":
                parts.append(self._variable())
            elif character == self._escape and self._text.startswith(('"', "$", self._escape), self._at):
                parts.append(self._escaped(keeps_escapes))
            else:
                parts.append("\\\\" if keeps_escapes and character == "\\" else character)
        return "".join(parts)

    def _read(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _operand(self, stop: str, *, keeps_escapes: bool = False) -> str:
        self._depth += 1
        if self._depth > DEEPEST:
            raise Mistake(f"variables are nested more than {DEEPEST} deep")
        text = "".join(piece.text for piece in self._until(stop, keeps_escapes=keeps_escapes))
        self._depth -= 1
        return text

    def _variable(self) -> str:
        """Expand what follows a `$`."""
        if self._text.startswith("{", self._at):
            self._at += 1
            value = self._braced(self._read(_NAME), self._read(_OPERATOR))
        else:
            value = self._variables.get(name, "") if (name := self._read(_NAME)) else "$"
        self._room -= len(value)
        if self._room < 0:
            raise Mistake(f"the variables expand to more than {MOST_EXPANDED >> 20} MiB")
        return value

    def _braced(self, name: str, operator: str) -> str:
        if not (name and operator):
            raise Mistake(f"`${{{name}` goes on with something that cannot be expanded")
        value = self._variables.get(name, "")
        if operator == "}":
            return value
        if operator[0] in "#%":
            return _trim(value, operator, self._operand("}", keeps_escapes=True))
        if operator[0] == "/":
            pattern = self._operand("/", keeps_escapes=True)
            return _replace(value, pattern, self._operand("}"), everywhere=operator == "//")
        operand = self._operand("}")
        is_set = bool(value) if operator[0] == ":" else name in self._variables
        if operator[-1] == "+":
            return operand if is_set else ""
        if operator[-1] == "?" and not is_set:
            raise Mistake(f"{name}: {operand or 'it must be set'}")
        return value if is_set else operand
