"""Parsing `/etc/passwd`, `/etc/group` and the other files of that format."""

import os

LARGEST_ID = 2**32 - 2

Rows = list[list[str]]


def parse_rows(content: bytes) -> Rows:
    """Split a file into lines, and each line at its colons."""
    return [line.split(":") for line in os.fsdecode(content).split("\n") if line]


def number(text: str) -> int | None:
    """Parse a user or group id, or return None if the text is not one."""
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= LARGEST_ID
    return int(text) if valid else None
