"""Which instructions and flags there are, and which of them are refused."""

import csv
import difflib

from .instructions import Instruction, parse_instruction
from .words import Mistake

_COPYING = "chown chmod link exclude"
FLAGS = {
    "FROM": "platform",
    "RUN": "mount network security",
    "COPY": f"{_COPYING} from parents",
    "ADD": f"{_COPYING} checksum unpack",
    **dict.fromkeys(["ENV", "LABEL", "VOLUME"], "unset"),
    "HEALTHCHECK": "interval timeout start-period start-interval retries",
} | dict.fromkeys("ARG CMD ENTRYPOINT EXPOSE MAINTAINER ONBUILD SHELL STOPSIGNAL USER WORKDIR".split(), "")
MOUNT_KEYS = {
    "bind": "target source from rw ro",
    "cache": "target id sharing ro rw mode uid gid",
    "secret": "target id source env required mode uid gid",
    "tmpfs": "target size",
}
MOUNT_ALIASES = {"dst": "target", "destination": "target", "src": "source", "readonly": "ro", "readwrite": "rw"}


def flag_values(instruction: Instruction, name: str) -> list[str]:
    """List the values of a flag. One with no value is `true`."""
    pairs = (flag[2:].partition("=") for flag in instruction.flags)
    return [value if equals else "true" for key, equals, value in pairs if key == name]


def flag(instruction: Instruction, name: str, default: str = "") -> str:
    return [default, *flag_values(instruction, name)][-1]


def is_true(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise Mistake(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def mount_fields(text: str) -> dict[str, str]:
    """Parse the value of a `--mount`. Its `type` is always set."""
    pairs = (field.partition("=") for field in next(csv.reader([text[:100_000]]), []))
    fields = {MOUNT_ALIASES.get(key.lower(), key.lower()): value if equals else "true" for key, equals, value in pairs}
    kind = fields.setdefault("type", "bind")
    if kind not in MOUNT_KEYS:
        raise Mistake(f"a mount of the type {kind} is not supported, only {', '.join(MOUNT_KEYS)}")
    for key in fields.keys() - {"type", *MOUNT_KEYS[kind].split()}:
        raise Mistake(f"`{key}` is not supported in a mount of the type {kind}")
    if kind != "secret" and not fields.get("target"):
        raise Mistake("a mount needs a `target`")
    return fields


def check(instruction: Instruction) -> None:
    """Refuse an instruction that is unknown, or that asks for something that is not supported."""
    name = instruction.name
    if name not in FLAGS:
        close = difflib.get_close_matches(name[:40], FLAGS, 1)
        raise Mistake(f"there is no instruction {name[:40]}" + "".join(f"; did you mean {each}?" for each in close))
    for each in instruction.flags:
        if each[2:].partition("=")[0] not in FLAGS[name].split():
            raise Mistake(f"{name} {each.partition('=')[0]} is not supported")
    if not instruction.rest and name not in ("CMD", "ENTRYPOINT"):
        raise Mistake(f"{name} needs an argument")
    for key, allowed in (("network", ("default", "none")), ("security", ("sandbox",))):
        if (value := flag(instruction, key, allowed[0])) not in allowed:
            raise Mistake(f"RUN --{key}={value} is not supported")
    for mount in flag_values(instruction, "mount"):
        mount_fields(mount)
    if name == "ONBUILD":
        inner = parse_instruction(instruction.rest, instruction.line, instruction.escape)
        if inner.name in ("ONBUILD", "FROM", "MAINTAINER"):
            raise Mistake(f"{inner.name} cannot follow ONBUILD")
        check(inner)
