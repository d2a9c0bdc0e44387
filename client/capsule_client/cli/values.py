"""Reads the values of options, such as sizes, durations and ports, as people type them."""

import os
import re
from argparse import ArgumentTypeError

from ..wire.settings import SecretMount, User

NUMBER = r"([0-9]{1,16}(?:\.[0-9]*)?|\.[0-9]+)"
SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def duration(text: str) -> float:
    """In seconds."""
    part = rf"{NUMBER} ?(ms|sec|min|s|m|h|d) ?"
    spelled = f"{text}s" if re.fullmatch(NUMBER, text) else text.strip().lower()
    if not re.fullmatch(f"(?:{part})+", spelled):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, spelled))


def size(text: str) -> int:
    """In bytes. As in Docker, K, M, G and T are powers of 1,024."""
    match = re.fullmatch(rf"{NUMBER} ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    return round(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


def variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise ArgumentTypeError(f"{name} is not set here; write {name}=VALUE")
    return name, value if given else os.environ[name]


def label(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def secret(text: str) -> SecretMount:
    name, _, variable = text.partition(":")
    return SecretMount(name, name, variable=variable or None)


def user(text: str) -> User:
    name, _, others = text.partition(":")
    return User(name, list(filter(None, others.split(","))))


def port(text: str) -> tuple[int, int | None]:
    """The capsule's port, and the host's."""
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if not match:
        raise ArgumentTypeError(f"{text!r} is not PORT or HOST_PORT:PORT")
    return int(match[2]), int(match[1]) if match[1] else None
