"""Reads the values of options, such as sizes, durations and ports, as people type them."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from ..wire.quantities import parse_duration, parse_size
from ..wire.settings import Membership, SecretMount, User


def _for_argparse[T](parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser so that argparse shows its message, which it does not for a `ValueError`."""

    def read(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(error) from None

    return read


duration = _for_argparse(parse_duration)
size = _for_argparse(parse_size)


def variable(text: str) -> tuple[str, str]:
    """Read `NAME=VALUE`, or a `NAME` whose value comes from our own environment."""
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise ArgumentTypeError(f"{name} is not set here; write {name}=VALUE")
    return name, value if given else os.environ[name]


def env_file(path: str) -> list[tuple[str, str]]:
    """Read a file of `NAME=VALUE` lines, as `.env` files are written. Nothing in it is expanded."""
    from dotenv.parser import parse_stream  # Rarely needed, and slow to import.

    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = list(parse_stream(file))
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentTypeError(f"{path} is not UTF-8; save it in that encoding") from None
    for line in lines:
        if line.error or (line.key and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", line.key)):
            text = line.original.string
            number = line.original.line + text[: -len(text.lstrip())].count("\n")
            raise ArgumentTypeError(f"line {number} of {path} is not NAME=VALUE")
    return [variable(line.key) if line.value is None else (line.key, line.value) for line in lines if line.key]


def label(text: str) -> tuple[str, str]:
    """Read `KEY=VALUE`."""
    name, _, value = text.partition("=")
    return name, value


def label_filter(text: str) -> tuple[str, str | None]:
    """Read `KEY[=VALUE]`."""
    name, equals, value = text.partition("=")
    return name, value if equals else None


def secret(text: str) -> SecretMount:
    """Read `NAME[:VARIABLE][@HOST[:PORT],...]`."""
    before, at, hosts = text.partition("@")
    name, _, variable = before.partition(":")
    return SecretMount(name, name, variable=variable or None, hosts=hosts.split(",") if at else [])


def membership(text: str) -> Membership:
    """Read `NAME[:ALIAS,...]`."""
    name, _, aliases = text.partition(":")
    return Membership(name, list(filter(None, aliases.split(","))))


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
