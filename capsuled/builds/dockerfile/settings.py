"""The instructions that change an image's settings, and no file."""

import re
import signal
from collections.abc import Callable

from capsule_client.wire.images import ImageSettings
from capsule_client.wire.quantities import parse_duration
from capsule_client.wire.services import Healthcheck

from .flags import flag
from .instructions import Instruction, parse_instruction
from .words import Mistake

DEFAULT_SHELL = ["/bin/sh", "-c"]
_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?")


def command_of(instruction: Instruction, settings: ImageSettings) -> list[str]:
    """Return an instruction's program and arguments: its JSON list, or the shell with its text."""
    words = instruction.as_json()
    return [*(settings.shell or DEFAULT_SHELL), instruction.rest] if words is None else words


def _ports(word: str) -> list[str]:
    found = _PORTS.fullmatch(word.lower())
    if not found or not int(found[1]) <= int(found[2] or found[1]) < 65536:
        raise Mistake(f"{word!r} is not a port or a range of ports")
    return [f"{port}/{found[3] or 'tcp'}" for port in range(int(found[1]), int(found[2] or found[1]) + 1)]


def _healthcheck(instruction: Instruction) -> Healthcheck:
    inner = parse_instruction(instruction.rest, instruction.line, instruction.escape)
    if inner.name == "NONE" and not inner.rest:
        return Healthcheck(["NONE"])
    if inner.name != "CMD" or not inner.rest:
        raise Mistake("HEALTHCHECK takes NONE, or CMD and a command")
    words = inner.as_json()
    try:
        names = "interval", "timeout", "start-period", "start-interval"
        interval, timeout, period, early = (parse_duration(flag(instruction, name, "0s")) for name in names)
        retries = int(flag(instruction, "retries", "0"))
        if not (0 <= retries <= 10**9 and max(interval, timeout, period, early) <= 10**9):
            raise ValueError("it is negative, or far too large")
    except ValueError as error:
        raise Mistake(f"a flag of HEALTHCHECK is wrong: {error}") from None
    return Healthcheck(
        ["CMD-SHELL", inner.rest] if words is None else ["CMD", *words], interval, timeout, period, early, retries
    )


def _signal(text: str) -> str:
    if not (
        text.isdecimal() or f"SIG{text.upper().removeprefix('SIG').partition('+')[0]}" in signal.Signals.__members__
    ):
        raise Mistake(f"there is no signal {text}")
    return text


def _whole_text(instruction: Instruction) -> str:
    return "\n".join([instruction.rest, *(each.raw + each.name for each in instruction.heredocs)])


def unset(instruction: Instruction, settings: ImageSettings, names: set[str]) -> None:
    """Take these variables, labels or volumes out of the settings."""
    if instruction.name == "ENV":
        settings.variables = {name: value for name, value in settings.variables.items() if name not in names}
    elif instruction.name == "LABEL":
        settings.labels = {name: value for name, value in settings.labels.items() if name not in names}
    else:
        settings.volumes = [path for path in settings.volumes if path not in names]


def apply_setting(instruction: Instruction, settings: ImageSettings, expand: Callable[[str], str]) -> None:
    """Change the settings as an instruction says."""
    match instruction.name:
        case "CMD":
            settings.command = command_of(instruction, settings)
        case "ENTRYPOINT":
            settings.entrypoint = command_of(instruction, settings)
        case "USER":
            settings.user = expand(instruction.rest)
        case "LABEL":
            settings.labels = settings.labels | {expand(name): expand(text) for name, text in instruction.as_pairs()}
        case "EXPOSE":
            ports = [port for word in expand(instruction.rest).split() for port in _ports(word)]
            settings.ports = sorted({*settings.ports, *ports})
        case "VOLUME":
            settings.volumes = sorted({*settings.volumes, *filter(None, map(expand, instruction.as_list()))})
        case "STOPSIGNAL":
            settings.stop_signal = _signal(expand(instruction.rest))
        case "HEALTHCHECK":
            settings.healthcheck = _healthcheck(instruction)
        case "SHELL":
            if not (shell := instruction.as_json()):
                raise Mistake('SHELL takes a list in JSON, such as ["bash", "-c"]')
            settings.shell = shell
        case "ONBUILD":
            settings.on_build = [*settings.on_build, _whole_text(instruction)]
        case "MAINTAINER":
            settings.author = instruction.rest
