"""Working out what an apply would write, and describing that."""

import contextlib
import itertools
from collections.abc import Iterator

from ....link.failures import Failure, printable
from ....link.overlay_messages import (
    ChangedPath,
    ChangeKind,
    Findings,
    HeldPath,
    HostOverlay,
    RefReport,
    ReviewReport,
    Select,
)
from ...serving import Request
from .git.refs import read_refs
from .git_guarding import GitGuard
from .git_merging import Merge, Move
from .manifest import COPY
from .pair import Pair
from .paths import above, join, name_of, parent_of, shown
from .planning import Transfer
from .steps import Step

SHOWN_COMMITS = 20
COUNTED_COMMITS = 1000
MOST_CHANGES = 1_000_000


def _select(plan: Transfer, only: list[str]) -> None:
    """Drop the changes that lie outside some paths, but for the folders and git's objects that the others need."""
    named = set(only)
    changed = {step.path for step in plan.steps if step.verdict != "dropped"}

    def is_named(path: str) -> bool:
        return path in named or not named.isdisjoint(above(path))

    for merge in plan.merges:
        merge.checkouts = merge.checkouts if is_named(join(merge.folder, "HEAD")) else []
        merge.moves = [move for move in merge.moves if is_named(join(merge.folder, move.name))]
        changed.update(join(merge.folder, move.name) for move in merge.moves)
        if merge.moves or any(name_of(path) in ("index", "HEAD") and merge.has(path) for path in only):
            named.add(join(merge.folder, "objects"))
    folders = {folder for path in changed for folder in above(path)}
    if unknown := [path for path in only if path and path not in changed and path not in folders]:
        raise Failure(f"the capsule has no change at {shown(unknown)}", "notFound", field="only")
    leading = {folder for path in named for folder in above(path)}
    for step in plan.steps:
        if not (is_named(step.path) or (step.makes_folder and step.path in leading)):
            step.verdict = "dropped"


def plan_apply(pair: Pair, only: list[str] | None, *, skip_ignored: bool) -> tuple[Transfer, list[Step]]:
    """Plan an apply, and return the steps that it would take. Every view of an overlay's changes comes from here."""
    plan = Transfer(pair, COPY)
    plan.compare()
    if only is not None:
        _select(plan, only)
    if skip_ignored:
        plan.drop_ignored(wanted=only or ())
    GitGuard(pair, only or []).mark(plan.steps)
    return plan, plan.settle()


def _report_ref(pair: Pair, merge: Merge, move: Move) -> RefReport:
    commits = list(itertools.islice(merge.new_commits(move), COUNTED_COMMITS))
    return {
        "repository": printable(pair.inside(merge.folder).removesuffix("/")),
        "name": printable(move.name),
        "old": move.old and printable(move.old),
        "new": move.new and printable(move.new),
        "commits": [f"{commit.id[:7]} {commit.subject[:200]}" for commit in commits[:SHOWN_COMMITS]],
        "commitCount": len(commits),
        "conflict": move.is_conflict,
        "keptAs": move.spare_name and printable(move.spare_name),
    }


def _refs_of_new_repositories(pair: Pair, steps: list[Step]) -> Iterator[RefReport]:
    for step in steps:
        if not step.old and name_of(step.path) == "HEAD" and name_of(folder := parent_of(step.path)) == ".git":
            refs = read_refs(pair.copy, folder)
            merge = Merge(pair, COPY, folder, refs, keeps_objects=True)
            branches = [Move(name, None, refs[name]) for name in sorted(refs) if name.startswith("refs/heads/")]
            yield from (_report_ref(pair, merge, move) for move in branches)


def findings(pair: Pair, plan: Transfer, steps: list[Step]) -> Findings:
    """Describe what a plan does to repositories, and what it leaves out. It must not have been carried out yet."""
    unsafe = {step.path: step for step in plan.steps if step.verdict == "unsafe"}
    refs = [_report_ref(pair, merge, move) for merge in plan.merges for move in merge.moves]
    return {
        "conflicts": [printable(pair.inside(path)) for path in plan.conflicts()],
        "leftOut": [
            HeldPath(path=printable(pair.inside(path)), why=step.why)
            for path, step in unsafe.items()
            if parent_of(path) not in unsafe
        ],
        "ignored": sum(step.verdict == "ignored" for step in plan.steps),
        "refs": refs + list(_refs_of_new_repositories(pair, steps)),
        "checkouts": plan.checkouts(),
        "gitFiles": sum(pair.contents.is_gits(f"{step.path}/") for step in steps),
    }


def list_changes(overlay: HostOverlay, prefix: str) -> list[tuple[str, ChangeKind, bool]]:
    """List each path that an apply would write, git's too, and whether it is in conflict."""
    with contextlib.ExitStack() as stack:
        pair = Pair(overlay, prefix, stack)
        plan, _ = plan_apply(pair, None, skip_ignored=False)
        plan.finish()
    steps = [step for step in plan.steps if step.verdict in (None, "conflict")]
    changes = [(pair.inside(step.path), step.kind, bool(step.verdict)) for step in steps]
    for merge in plan.merges:
        for move in merge.moves:
            changes.append(
                (pair.inside(join(merge.folder, move.name)), "modified" if move.old else "added", move.is_conflict)
            )
            if move.spare_name and not move.is_conflict:
                changes.append((pair.inside(join(merge.folder, move.spare_name)), "added", False))
    return changes


def review(request: Request[Select, ReviewReport], prefix: str) -> None:
    """Reply with all that an apply would write, and would not."""
    fields = request.fields
    with contextlib.ExitStack() as stack:
        pair = Pair(fields["overlay"], prefix, stack)
        plan, steps = plan_apply(pair, fields["only"], skip_ignored=fields["skip_ignored"])
        found = findings(pair, plan, steps)
        plan.finish()
    changes = [
        ChangedPath(path=printable(pair.inside(step.path)), change=step.kind, conflict=bool(step.verdict))
        for step in plan.steps
        if step.verdict in (None, "conflict") and not pair.contents.is_gits(f"{step.path}/")
    ]
    if len(changes) > MOST_CHANGES:
        raise Failure(f"a review holds at most {MOST_CHANGES:,} changes; narrow it with `only`", "limitExceeded")
    request.reply({**found, "changes": changes})
