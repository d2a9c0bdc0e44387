"""Which commands a capsule refuses. This catches mistakes; the boundary is the sandbox."""

import fnmatch
import posixpath

from capsule_client.wire.settings import Policy

from .record import EntryRecord

NO_ELEVATION = "allowElevated: false"


def stricter(one: Policy, other: Policy) -> Policy:
    return Policy(
        list(dict.fromkeys([*one.deny, *other.deny])),
        one.allow_elevated and other.allow_elevated,
        one.allow_package_network and other.allow_package_network,
    )


def is_root(user: str | None) -> bool:
    """Say whether a user is root by its name or number. The init catches other names for uid 0."""
    name = (user or "").partition(":")[0]
    return name == "root" or set(name) == {"0"}


def broken_rule(policy: Policy, record: EntryRecord) -> str | None:
    """Return the rule that refuses a command, if any does."""
    if not policy.allow_elevated and is_root(record.user):
        return NO_ELEVATION
    if not policy.deny:
        return None
    first = record.command.strip() if record.options.is_text else posixpath.basename(record.command)
    line = " ".join([first, *record.arguments])
    return next((pattern for pattern in policy.deny if fnmatch.fnmatchcase(line, pattern)), None)
