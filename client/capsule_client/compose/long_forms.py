"""Rewriting a service's short forms as the long ones, with absolute paths, as `docker compose config` shows them."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable
from typing import Any

from ..wire.errors import InvalidParams
from ..wire.quantities import parse_duration, parse_size
from .reading import Tree

_PORT = re.compile(r"(?:(?:\[?(.*?)\]?:)?([0-9-]*):)?([0-9-]+)(?:/(\w+))?")
TRUTHS = {"true": True, "yes": True, "on": True, "y": True, "false": False, "no": False, "off": False, "n": False}


def text(value: object) -> str:
    if isinstance(value, dict | list) or value is None:
        raise ValueError("it should be a plain value")
    return str(value).lower() if isinstance(value, bool) else str(value)


def truth(value: object) -> bool:
    if text(value).lower() not in TRUTHS:
        raise ValueError(f"{value!r} is neither true nor false")
    return TRUTHS[text(value).lower()]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def mapping(value: Any) -> Tree:
    if not isinstance(value or {}, dict):
        raise ValueError("it should be a mapping")
    return dict(value or {})


def absolute(path: object, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(text(path))))


def pairs(value: Any) -> dict[str, str | None]:
    """Read a mapping, or a list of `NAME=VALUE`. A name alone has the value None."""
    if isinstance(value, list):
        return {name: rest if equals else None for name, equals, rest in (text(each).partition("=") for each in value)}
    return {name: None if each is None else text(each) for name, each in mapping(value).items()}


def _texts(value: Any) -> list[str]:
    return [text(each) for each in listed(value)]


def tmpfs_options(written: str) -> tuple[str, int | None, int]:
    """Read `TARGET[:size=SIZE,mode=MODE]`."""
    target, _, rest = written.partition(":")
    options = {key: value for key, _, value in (option.partition("=") for option in rest.split(","))}
    return target, parse_size(options.get("size", "0")) or None, int(options.get("mode", "1777"), 8)


def _attachments(value: Any) -> Tree:
    named = dict.fromkeys(_texts(value)) if isinstance(value, list) else mapping(value)
    return {name: convert(each, {"aliases": _texts}) or None for name, each in named.items()}


def _size(value: object) -> str:
    return "-1" if text(value) == "-1" else str(parse_size(text(value)))


def _duration(value: object) -> str:
    seconds = parse_duration(text(value))
    if seconds < 1:
        return f"{seconds * 1000:g}ms" if seconds else "0s"
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours}h" * bool(hours) + f"{minutes}m" * (seconds >= 60) + f"{seconds % 60:g}s"


def _words(value: Any) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else _texts(value)


def convert(tree: Any, forms: dict[str, Callable[[Any], Any]]) -> Tree:
    """Rewrite the keys of a mapping that `forms` has, and leave out those with no value."""
    converted = {}
    for key, value in mapping(tree).items():
        try:
            if value is not None:
                converted[key] = forms[key](value) if key in forms else value
        except (ValueError, TypeError, KeyError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise InvalidParams(f"`{key}.{cause[1:]}" if cause.startswith("`") else f"`{key}`: {cause}") from None
    return converted


def _numbers(span: str) -> range:
    first, _, last = span.partition("-")
    if not 0 <= int(first) <= int(last or first) < 65536:
        raise ValueError(f"{span} is not a port or a range of ports")
    return range(int(first), int(last or first) + 1)


def _ports(value: Any) -> list[Tree]:
    usual = {"mode": "ingress", "protocol": "tcp"}
    if isinstance(value, dict):
        return [usual | convert(value, {"published": text}) | {"target": int(value["target"])}]
    if not (found := _PORT.fullmatch(text(value))):
        raise ValueError(f"{value!r} is not [[ADDRESS:]HOST_PORT:]PORT")
    address, outer, inner, protocol = found.groups()
    targets = _numbers(inner)
    published = [outer] * len(targets) if not outer or len(targets) == 1 else list(map(str, _numbers(outer)))
    if len(published) != len(targets):
        raise ValueError(f"the ranges in {value!r} differ in length")
    given = ({"host_ip": address, "published": each, "protocol": protocol} for each in published)
    return [
        usual | {"target": port} | {k: v for k, v in more.items() if v}
        for port, more in zip(targets, given, strict=True)
    ]


def _volume(value: Any, folder: str) -> Tree:
    if not isinstance(value, dict):
        *first, target = (parts := text(value).split(":"))[:2]
        if len(parts) > 3 or not all(parts):
            raise ValueError(f"{value!r} is not [SOURCE:]TARGET[:MODE]")
        options = parts[2].split(",") if len(parts) == 3 else []
        kind = "bind" if first and first[0].startswith(("/", ".", "~")) else "volume"
        value = {"type": kind, "source": "".join(first) or None, "target": target, "read_only": "ro" in options or None}
        value[kind] = {"nocopy": True} if "nocopy" in options else {}
    forms: dict[str, Callable[[Any], Any]] = {"read_only": truth, "source": text, "bind": mapping, "volume": mapping}
    volume = convert(value, forms | {"tmpfs": lambda each: convert(each, {"size": _size, "mode": int})})
    volume |= {"type": text(volume["type"]), "target": posixpath.normpath(text(volume["target"]))}
    return volume | {"source": absolute(volume["source"], folder)} if volume["type"] == "bind" else volume


def _uses(value: Any) -> list[Tree]:
    given = (convert(each, {"target": text}) if isinstance(each, dict) else {"source": each} for each in listed(value))
    return [each | {"source": text(each["source"])} for each in given]


def _build(value: Any, folder: str) -> Tree:
    def context(path: Any) -> str:
        return text(path) if re.match(r"\w+://|git@", text(path)) else absolute(path, folder)

    forms: dict[str, Callable[[Any], Any]] = {"context": context, "args": pairs, "labels": pairs, "no_cache": truth}
    forms |= dict.fromkeys(["dockerfile", "dockerfile_inline", "target"], text) | {"tags": _texts, "secrets": _uses}
    return convert({"context": value} if isinstance(value, str) else value, forms)


def _healthcheck(value: Any) -> Tree:
    forms: dict[str, Callable[[Any], Any]] = dict.fromkeys(
        ["interval", "timeout", "start_period", "start_interval"], _duration
    )
    forms["test"] = lambda test: ["CMD-SHELL", test] if isinstance(test, str) else [text(each) for each in test]
    return convert(value, forms | {"retries": int, "disable": truth})


def _depends_on(value: Any) -> Tree:
    named = dict.fromkeys(map(text, value)) if isinstance(value, list) else mapping(value)
    usual = {"condition": "service_started", "required": True}
    return {name: usual | convert(each, {"required": truth, "condition": text}) for name, each in named.items()}


def _hosts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={text(address)}" for name, addresses in value.items() for address in listed(addresses)]
    return [each if "=" in each else each.replace(":", "=", 1) for each in map(text, listed(value))]


def _ulimit(value: Any) -> Any:
    return {"soft": int(value["soft"]), "hard": int(value["hard"])} if isinstance(value, dict) else int(value)


def _deploy(value: Any) -> Tree:
    def amounts(each: Any) -> Tree:
        return convert(each, {"cpus": float, "memory": _size, "pids": int})

    forms: dict[str, Callable[[Any], Any]] = {
        "replicas": int,
        "resources": lambda each: convert(each, {"limits": amounts, "reservations": amounts}),
        "restart_policy": lambda each: convert(each, {"condition": text, "max_attempts": int}),
    }
    return convert(value, forms)


def _grants(value: Any, folder: str) -> list[Tree]:
    """Read a service's `secrets` or `configs`, which by default lie in `folder`."""
    return [each | {"target": posixpath.join(folder, each.get("target") or each["source"])} for each in _uses(value)]


def env_file(value: Any, folder: str) -> Tree:
    given = convert(value if isinstance(value, dict) else {"path": value}, {"required": truth})
    return {"required": True} | given | {"path": absolute(given["path"], folder)}


def long_service(service: Any, folder: str) -> Tree:
    """Rewrite a service, whose relative paths start at `folder`."""
    forms: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys("image user hostname working_dir container_name restart network_mode".split(), text),
        **dict.fromkeys("stop_signal platform runtime pull_policy".split(), text),
        **dict.fromkeys("init privileged read_only stdin_open tty".split(), truth),
        **dict.fromkeys("mem_limit mem_reservation memswap_limit shm_size".split(), _size),
        **dict.fromkeys("expose links cap_add cap_drop profiles".split(), _texts),
        **dict.fromkeys(["command", "entrypoint"], _words),
        **dict.fromkeys(["environment", "labels"], pairs),
        **dict.fromkeys(["pids_limit", "scale"], int),
        "build": lambda each: _build(each, folder),
        "configs": lambda each: _grants(each, "/"),
        "cpus": float,
        "depends_on": _depends_on,
        "deploy": _deploy,
        "env_file": lambda each: [env_file(item, folder) for item in listed(each)],
        "extra_hosts": _hosts,
        "healthcheck": _healthcheck,
        "networks": _attachments,
        "ports": lambda each: [port for item in listed(each) for port in _ports(item)],
        "secrets": lambda each: _grants(each, "/run/secrets"),
        "stop_grace_period": _duration,
        "tmpfs": lambda each: [item for item in _texts(each) if tmpfs_options(item)],
        "ulimits": lambda each: {name: _ulimit(item) for name, item in mapping(each).items()},
        "volumes": lambda each: [_volume(item, folder) for item in listed(each)],
    }
    return convert(service, forms)
