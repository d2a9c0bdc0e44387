"""Filling variables into a compose file's values."""

import re
from collections.abc import Mapping
from typing import Any

DEEPEST = 32
_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(\}|:?[-+?])|(\{))", re.ASCII)
_BRACES = re.compile(r"[{}]")


def _end_of_operand(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACES.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth > DEEPEST:
            raise ValueError(f"variables are nested more than {DEEPEST} deep")
        if not depth:
            return brace.start()
    raise ValueError("a `${` is never closed")


def interpolate(text: str, variables: Mapping[str, str], unset: set[str]) -> str:
    """Fill in `$NAME` and `${NAME…}`, and add to `unset` the names that had no value. Raises `ValueError`."""
    parts, position = [], 0
    while found := _REFERENCE.search(text, position):
        parts.append(text[position : found.start()])
        position = found.end()
        dollar, bare, braced, operator, stray = found.groups()
        if stray:
            raise ValueError("a `${` is not followed by a name and `}`, `-`, `+` or `?`; write `$$` for a dollar sign")
        name = bare or braced
        if dollar or operator in (None, "}"):
            if name and name not in variables:
                unset.add(name)
            parts.append(dollar or variables.get(name, ""))
            continue
        end = _end_of_operand(text, position)
        operand, position = text[position:end], end + 1
        is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
        if operator[-1] == "?" and not is_set:
            raise ValueError(f"the variable {name} is required: {interpolate(operand, variables, unset) or 'set it'}")
        if is_set == (operator[-1] == "+"):
            parts.append(interpolate(operand, variables, unset))
        elif is_set:
            parts.append(variables[name])
    return "".join([*parts, text[position:]])


def literal(value: Any) -> Any:
    """Double each dollar sign within a value, so that none is taken for a variable."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
