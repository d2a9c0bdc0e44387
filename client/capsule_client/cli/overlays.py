"""Finds a capsule's overlay mounts, and tells of the changes that they hold."""

from collections.abc import Callable, Iterable, Iterator

from ..blocking import Capsule
from ..wire.capsules import CapsuleSummary
from ..wire.changes import Applied, CheckoutChange, RefChange, Review
from ..wire.settings import Mount
from .output import complain

KINDS_OF_REF = {"refs/heads/": "branch", "refs/tags/": "tag", "refs/remotes/": "remote branch"}
SHOWN_PATHS = 10


def mounted(capsule: CapsuleSummary) -> list[Mount]:
    """List the overlays that a capsule has mounted."""
    return [each for each in capsule.virtual_file_system_mounts if each.mode == "overlay"]


def of_host_folders(capsule: CapsuleSummary) -> list[Mount]:
    """List the overlays whose changes can be applied, also those that were unmounted."""
    return [each for each in mounted(capsule) + capsule.unmounted_overlays if each.host_path]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(paths: Iterable[str]) -> str:
    """Name the first few of some paths."""
    names = list(paths)
    more = f" and {len(names) - SHOWN_PATHS:,} more" if len(names) > SHOWN_PATHS else ""
    return ", ".join(names[:SHOWN_PATHS]) + more


def _short(name: str) -> tuple[str, str]:
    """Split a ref's name into its kind and what people call it."""
    kinds = ((kind, name.removeprefix(prefix)) for prefix, kind in KINDS_OF_REF.items() if name.startswith(prefix))
    return next(kinds, ("ref", name))


def ref_lines(ref: RefChange, where: str = "") -> Iterator[str]:
    """Describe the change to a branch or a tag, and list its new commits."""
    kind, name = _short(ref.name)
    facts = ["new"] * (ref.old is None) + [counted(ref.commit_count, "new commit")] * (ref.commit_count > 0)
    facts = facts or [f"moved to {(ref.new or '')[:7]}"]
    if ref.kept_as and ref.conflict:
        facts.append(f"in conflict with the host's, so it arrives as {_short(ref.kept_as)[1]}")
    elif ref.kept_as:
        facts.append(f"rewritten, so the host's is kept as {_short(ref.kept_as)[1]}")
    yield f"{kind} {name}{where}: {', '.join(facts)}"
    yield from (f"  {line}" for line in ref.commits)


def checkout_line(checkout: CheckoutChange, written: str) -> str:
    """Say that the two sides are on different branches, and whether the one that is `written` to follows."""
    host, capsule = (
        _short(head)[1] if "/" in head else f"the commit {head[:7]}" for head in (checkout.host, checkout.capsule)
    )
    outcome = (
        f"{written} follows" if checkout.follows else "each stays there, so commits are carried without their files"
    )
    return f"checkout: the host is on {host} and the capsule on {capsule}; {outcome}"


def tell_what_is_left_out(result: Review | Applied, name: Callable[[str], str]) -> None:
    """Name on standard error what is not applied, apart from conflicts. `name` words a path."""
    for each in result.left_out:
        complain(f"left out {name(each.path)}, since {each.why}; `apply --only` takes it if you name it")
    if result.ignored:
        complain(f"left out {counted(result.ignored, 'change')} to what git ignores; --all counts those too")


def count_work(review: Review) -> int:
    """Count the changes that a person would see in a review."""
    return len(review.changes) + len(review.refs) + len(review.left_out) or int(review.has_work)


def offer_changes(capsule: Capsule) -> bool:
    """Tell the user how to review and apply the changes in a capsule's overlays. Say whether there are any."""
    mounts = mounted(capsule.get())
    counts = [
        count_work(capsule.review_changes(mount.mount_name))
        if mount.host_path
        else len(capsule.diff(mount.target or "/"))
        for mount in mounts
    ]
    id = capsule.id[:8]
    if any(counts):
        names = [mount.mount_name for mount, count in zip(mounts, counts, strict=True) if mount.host_path and count]
        takes = "".join(f"  take them:   capsule apply {id} {name}\n" for name in names)
        summary = f"kept capsule {id} for its {counted(sum(counts), 'change')}"
        complain(f"{summary}\n  review them: capsule diff --patch {id}\n{takes}  drop them:   capsule rm {id}")
    return any(counts)
