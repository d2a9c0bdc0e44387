"""Reads sizes and durations as people type them, for the CLI and the config file."""

import re

NUMBER = r"([0-9]{1,16}(?:\.[0-9]*)?|\.[0-9]+)"
SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_duration(text: str) -> float:
    """Read a duration such as `90s` or `1h30m`, as seconds."""
    part = rf"{NUMBER} ?(ms|sec|min|s|m|h|d) ?"
    spelled = f"{text}s" if re.fullmatch(NUMBER, text) else text.strip().lower()
    if not re.fullmatch(f"(?:{part})+", spelled):
        raise ValueError(f"{text!r} is not a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, spelled))


def parse_size(text: str) -> int:
    """Read a size such as `512M`, as bytes. As in Docker, K, M, G and T are powers of 1,024."""
    match = re.fullmatch(rf"{NUMBER} ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 2G")
    number, unit = match.groups("")
    return round(float(number) * BYTES[unit])
