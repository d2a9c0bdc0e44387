"""Finding tracked files that a capsule's git has deleted only because they are hidden from it, as `commit -a` does."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from .git.objects import Commit, deleted_paths
from .hiding import Hiding
from .paths import above, join, shown

# A capsule can make a few trees that stand for any number of files.
MOST_DELETIONS = 1_000_000


def hidden_among(hiding: Hiding, top: str, paths: Iterable[str]) -> list[str]:
    """Choose the hidden ones of these paths, which are from the top of a checkout."""

    def is_hidden(path: str) -> bool:
        places = [(path, False), *((folder, True) for folder in above(path) if folder)]
        return any(hiding.may_hide(*place) and hiding.hides(*place) for place in places)

    return sorted(filter(is_hidden, {join(top, path) for path in itertools.islice(paths, MOST_DELETIONS)}))


def deleted_by(
    commits: Iterable[Commit], find: Callable[[str], Commit | None], read: Callable[[str], bytes]
) -> Iterator[str]:
    """Yield the files that the first of these commits lacks, and that those which they start from have."""
    own = {commit.id: commit for commit in commits}
    for start in filter(None, map(find, {id for commit in own.values() for id in commit.parents} - own.keys())):
        yield from deleted_paths(read, start.tree, next(iter(own.values())).tree)


def among_files_of(commit: Commit | None, paths: Iterable[str], read: Callable[[str], bytes]) -> Iterator[str]:
    """Yield those of these paths that a commit has."""
    if commit and (wanted := set(paths)):
        files = itertools.islice(deleted_paths(read, commit.tree, None), MOST_DELETIONS)
        yield from wanted.intersection(files)


def explain(paths: list[str]) -> str:
    return (
        f"the capsule's git has deleted {shown(paths)}, which is only hidden from it;"
        " in the capsule, take that back from an earlier commit with `git reset COMMIT -- PATH`, and commit"
    )
