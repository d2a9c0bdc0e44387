"""Reads the values of options, such as sizes, durations and ports, as people type them."""

import os
import re
from argparse import ArgumentTypeError

from ..wire.settings import SecretMount, User

NUMBER = r"([0-9]{1,16}(?:\.[0-9]*)?|\.[0-9]+)"
SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def duration(text: str) -> float:
    """Read a duration such as `90s` or `1h30m`, as seconds."""
    part = rf"{NUMBER} ?(ms|sec|min|s|m|h|d) ?"
    spelled = f"{text}s" if re.fullmatch(NUMBER, text) else text.strip().lower()
    if not re.fullmatch(f"(?:{part})+", spelled):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, spelled))


def size(text: str) -> int:
    """Read a size such as `512M`, as bytes. As in Docker, K, M, G and T are powers of 1,024."""
    match = re.fullmatch(rf"{NUMBER} ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    number, unit = match.groups("")
    return round(float(number) * BYTES[unit])


def variable(text: str) -> tuple[str, str]:
    """Read `NAME=VALUE`, or a `NAME` whose value comes from our own environment."""
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise ArgumentTypeError(f"{name} is not set here; write {name}=VALUE")
    return name, value if given else os.environ[name]


def label(text: str) -> tuple[str, str]:
    """Read `KEY=VALUE`."""
    name, _, value = text.partition("=")
    return name, value


def secret(text: str) -> SecretMount:
    """Read `NAME[:VARIABLE]`."""
    name, _, variable = text.partition(":")
    return SecretMount(name, name, variable=variable or None)


def user(text: str) -> User:
    """Read `NAME[:SUDO_AS,...]`."""
    name, _, others = text.partition(":")
    return User(name, list(filter(None, others.split(","))))


def port(text: str) -> tuple[int, int | None]:
    """Read `[HOST_PORT:]PORT`, and return the capsule's port and then the host's."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not PORT or HOST_PORT:PORT")
    return int(match[2]), int(match[1]) if match[1] else None
