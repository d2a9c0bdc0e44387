"""Putting a capsule's refused and failed connections into words."""

from .results import Connections

MOST_NAMED = 10


def _line(found: Connections) -> str:
    host = f"[{found.host}]" if ":" in found.host else found.host
    if found.is_allowed:
        return f"the connection to {host}:{found.port} failed: {found.problem}"
    entry = host if found.port in (80, 443) else f"{host}:{found.port}"
    return f"refused {host}:{found.port}, since {found.problem}; --allow {entry} would let it through"


def explain_problems(problems: list[Connections]) -> list[str]:
    """Return a line for each of the first few, with the `--allow` that would let a refused one through."""
    more = len(problems) - MOST_NAMED
    return [*map(_line, problems[:MOST_NAMED]), *[f"and {more} more, which `capsule audit` lists"] * (more > 0)]
