"""The format of `/etc/passwd` and its kin."""

import os

LARGEST_ID = 2**32 - 2

Rows = list[list[str]]


def parse_rows(content: bytes) -> Rows:
    return [line.split(":") for line in os.fsdecode(content).split("\n") if line]


def number(text: str) -> int | None:
    valid = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= LARGEST_ID
    return int(text) if valid else None
