"""Merging a later compose file, or a service that extends another, into an earlier one."""

from collections.abc import Iterable
from typing import Any

from .reading import Tree

REPLACED = ("command", "entrypoint", "test")
# In these lists, a later item takes the place of one with its target.
BY_TARGET = ("volumes", "secrets", "configs")


def merge(base: Any, later: Any, key: str = "") -> Any:
    if isinstance(base, dict) and isinstance(later, dict):
        return base | {name: merge(base.get(name), value, name) for name, value in later.items()}
    if isinstance(base, list) and isinstance(later, list) and key not in REPLACED:
        by_target = key in BY_TARGET
        return list({repr(item.get("target", item) if by_target else item): item for item in (*base, *later)}.values())
    return base if later is None and isinstance(base, dict) else later


def without(tree: Tree, paths: Iterable[tuple[str, ...]]) -> Tree:
    """Return a tree without what lies at these paths."""
    for first, *rest in filter(None, paths):
        if not rest:
            tree = {name: value for name, value in tree.items() if name != first}
        elif isinstance(tree.get(first), dict):
            tree = tree | {first: without(tree[first], [tuple(rest)])}
    return tree
