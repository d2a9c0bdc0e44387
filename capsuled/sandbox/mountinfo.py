"""The host's mount table."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class HostMount(NamedTuple):
    root: str
    point: str
    kind: str
    options: list[str]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def host_mounts() -> list[HostMount]:
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = [_unescape(field) for field in line.split(b" ")]
        found.append(HostMount(fields[3], fields[4], fields[-3], fields[-1].split(",")))
    return found
