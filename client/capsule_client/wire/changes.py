"""The methods about what a capsule has changed, and about carrying changes between an overlay and its host folder."""

from typing import Literal

from .base import Answer, CapsuleId, Listing, Name, OnCapsule, Word
from .settings import Patterns

OverlayName = Name
"""The name of an overlay of a host folder, which may have been unmounted."""
Only = list[Word]
"""Count only the changes at or beneath these paths. A relative one starts at the top of the mount. A path that would be
left out, as a hook is, counts if it is named.
"""


class Change(Answer, omit_defaults=True, repr_omit_defaults=True):
    """A path that a capsule has changed."""

    path: str
    change: Literal["added", "modified", "deleted"]
    conflict: bool = False
    """Whether the host has changed it too, so that an apply will not write it."""


class Diff(Listing[Change]):
    """List what the capsule has changed at or beneath a path, in its image and its overlay mounts."""

    method = "capsuleRuns.diff"
    capsule_id: CapsuleId
    path: Word = "/"
    """List only changes at or beneath this path."""
    mount_name: Name | None = None
    """List only the changes in this overlay of a host folder, which may have been unmounted."""
    since: Name | None = None
    """Compare with this checkpoint, instead of with the start."""
    until: Name | None = None
    """Compare `since` with this checkpoint, instead of with the present."""


class LeftOut(Answer):
    """A change that an apply does not write unless `only` names it."""

    path: str
    why: str


class RefChange(Answer):
    """A branch, tag or other ref that a capsule has made or moved."""

    repository: str
    """The path of the repository's git folder."""
    name: str
    """Its full name, such as `refs/heads/main`."""
    old: str | None
    """Its value on the host, or null if it is new."""
    new: str | None
    commits: list[str]
    """The short id and the subject of the newest 20 of its commits that the host does not have."""
    commit_count: int
    """How many of its commits the host does not have, counted up to 1,000."""
    conflict: bool
    """Whether the host has moved it too, or has changed what must move with it."""
    kept_as: str | None
    """The ref that an apply makes so that no commit is lost: for the capsule's in a conflict, and for the host's if the
    capsule has rewritten them.
    """


class CheckoutChange(Answer):
    """A checkout in which the host and the capsule are on different branches."""

    repository: str
    """The path of the checkout's git folder."""
    host: str
    """The full name of the host's branch or, if it is on none, its commit."""
    capsule: str
    """The same for the capsule."""
    follows: bool
    """Whether the side that is written to takes the other's. If not, both have moved: each stays where it is, and
    commits are carried without their files.
    """


class Review(Answer):
    """What an apply would write, and what it would not."""

    changes: list[Change]
    """The changes to all but git's own files."""
    refs: list[RefChange]
    checkouts: list[CheckoutChange]
    git_files: int
    """How many of git's own files would be written, such as objects and the index."""
    conflicts: list[str]
    """The paths that the host has changed too, git's own among them."""
    left_out: list[LeftOut]
    ignored: int
    """How many changes `skipIgnored` leaves out."""

    @property
    def has_work(self) -> bool:
        """Whether deleting the capsule would lose anything but what was ignored."""
        return bool(self.changes or self.refs or self.git_files or self.conflicts or self.left_out)


class OnChanges[R](OnCapsule[R]):
    """The base of requests about some of the changes in one overlay."""

    mount_name: OverlayName
    only: Only | None = None
    skip_ignored: bool = False
    """Leave out the changes to what git ignores."""


class ReviewChanges(OnChanges[Review]):
    """Answer what `capsuleRuns.applyChanges` would do, with a summary of git's commits and branches."""

    method = "capsuleRuns.reviewChanges"


class PatchPiece(Answer):
    """The parameters of a `capsuleRuns.patchPiece` notification."""

    data: bytes


class Patch(OnChanges[None]):
    """Send what an apply would write, but for git's own files, as a patch for `git apply`. It comes in
    `capsuleRuns.patchPiece` notifications.
    """

    method = "capsuleRuns.patch"

    def is_repeatable(self) -> bool:
        return False


class Applied(Answer, omit_defaults=True, repr_omit_defaults=True):
    """How many paths were added, modified and deleted on the host, beside git's own, and what was not written."""

    added: int
    modified: int
    deleted: int
    refs: list[RefChange] = []
    checkouts: list[CheckoutChange] = []
    conflicts: list[str] = []
    """The paths that `skipConflicts` passed over."""
    left_out: list[LeftOut] = []
    ignored: int = 0
    """How many changes `skipIgnored` left out."""


class ApplyChanges(OnChanges[Applied]):
    """Write an overlay mount's changes to its host folder, unless they conflict with changes there."""

    method = "capsuleRuns.applyChanges"
    skip_conflicts: bool = False
    """Write all that is not in conflict, instead of nothing."""


class Synced(Answer):
    """How many paths were added, modified and deleted in the capsule, beside git's own, and what was not written."""

    added: int
    modified: int
    deleted: int
    conflicts: list[str]
    """The paths that both sides have changed. The capsule keeps its own."""
    hidden: list[str]
    """The paths that the host has, and that are hidden from the capsule."""
    checkouts: list[CheckoutChange]


class SyncChanges(OnCapsule[Synced]):
    """Bring what the host has changed into a live capsule's overlays, and keep what the capsule has changed."""

    method = "capsuleRuns.syncChanges"
    mount_name: Name | None = None
    """The overlay of a host folder; by default, each one that is mounted."""
    prefer_host: list[Word] = []
    """Where both sides have changed something at or beneath these paths, take the host's. A relative path starts at the
    top of the mount.
    """
    skip_ignored: bool = False
    """Do not name the conflicts in what git ignores."""
    hide: Patterns | None = None
    """A new `hide` for the mount. What it hides is taken out of the capsule, and what it no longer hides is put in."""
    ignore: Patterns | None = None
    """A new `ignore` for the mount."""
