"""What the daemon asks of a helper about an overlay of a host folder. Paths are relative to the state folder."""

from typing import Literal, TypedDict

from .helper_messages import CallerIds, OnDisks
from .layer_messages import Overlay
from .ops import Op

ChangeKind = Literal["added", "modified", "deleted"]


class HideRules(TypedDict):
    """Patterns of what is kept from the capsule: always, and if it is a file that git ignores."""

    always: list[str]
    if_ignored: list[str]
    # Whether the passwords and tokens in git's config files are kept from it too.
    git_logins: bool


class OnHostPath(TypedDict):
    """A folder or file of the host's, and whose rights to use there."""

    path: str
    caller: CallerIds


class HostFacts(TypedDict):
    """What a host path was found to be when it was mounted."""

    # Of the folder or, for a file, of the folder that holds it.
    inode: int
    is_file: bool
    is_git_folder: bool


class HostOverlay(OnHostPath, HostFacts):
    """An overlay of a host folder."""

    target: str
    # Where its upper layer and manifest lie.
    folder: str
    # The stored copy beneath the upper layer. Without one, that layer is a whole copy.
    stored: str | None
    # Whose the copy's files are, as the launcher sees it.
    owner: tuple[int, int]
    hide: HideRules
    # The patterns of the caller's own ignore file.
    ignore: list[str]
    # The paths within it that something else is mounted on.
    covered: list[str]


class OnOverlay(OnDisks):
    """Names an overlay."""

    overlay: HostOverlay


class Fill(OnOverlay):
    """An overlay whose empty upper layer is to get a copy of the host folder."""

    # An earlier stored copy of that folder, whose unchanged files are linked to.
    previous: str | None
    # Whether it is to be a stored copy.
    is_shared: bool
    # The bytes and the inodes that it may take.
    room: tuple[int, int]


class HostChanges(TypedDict):
    """How much the host has changed, and the paths that are hidden."""

    is_empty: bool
    entries: int
    size: int
    # How many folders the overlay has.
    folders: int
    hidden: list[str]


class BringIn(TypedDict):
    """How to write the host's changes."""

    # Whether nothing can be writing to the copy, and whether nothing has used it yet.
    is_alone: bool
    is_new: bool
    skip_ignored: bool
    prefer_host: list[str]
    room: tuple[int, int]


class Select(OnOverlay):
    """Which of a capsule's changes count."""

    # Paths within the overlay, or None for all.
    only: list[str] | None
    skip_ignored: bool


class Apply(Select):
    """Which changes to write."""

    skip_conflicts: bool
    # Whether a live capsule has the host folder itself beneath its upper layer, as version 0.1.0 mounted it.
    is_direct: bool


class Adopt(OnOverlay):
    """An overlay that version 0.1.0 mounted, and when it did."""

    since: int


class ChangedPath(TypedDict):
    """One path that a capsule has changed."""

    path: str
    change: ChangeKind
    conflict: bool


class HeldPath(TypedDict):
    """A change that an apply leaves out, and the reason."""

    path: str
    why: str


class RefReport(TypedDict):
    """The fields of the protocol's `RefChange`."""

    repository: str
    name: str
    old: str | None
    new: str | None
    commits: list[str]
    commitCount: int
    conflict: bool
    keptAs: str | None


class CheckoutReport(TypedDict):
    """The fields of the protocol's `CheckoutChange`."""

    repository: str
    host: str
    capsule: str
    follows: bool


class Findings(TypedDict):
    """The fields of the protocol's `Review`, but for its changes."""

    conflicts: list[str]
    leftOut: list[HeldPath]
    ignored: int
    refs: list[RefReport]
    checkouts: list[CheckoutReport]
    gitFiles: int


class ReviewReport(Findings):
    """All of an overlay's changes."""

    changes: list[ChangedPath]


class ChangeCounts(TypedDict):
    """How many changes of each kind were written."""

    added: int
    modified: int
    deleted: int


class ApplyReport(ChangeCounts, Findings):
    """What an apply wrote, and what it did not."""


class SyncReport(ChangeCounts):
    """What a sync wrote, and the paths that both sides have changed."""

    conflicts: list[str]
    checkouts: list[CheckoutReport]


class ListChanges(OnDisks):
    """The overlays whose changes to list, and which page of them."""

    parts: list[Overlay]
    overlays: list[HostOverlay]
    # Paths inside that something is mounted on.
    covered: list[str]
    within: str
    # The last path of the page before, in hex.
    after: str
    limit: int


class ChangesPage(TypedDict):
    """Some changes, and the `after` of the next page if there is one."""

    items: list[ChangedPath]
    next: str | None


DIFF = Op[ListChanges, ChangesPage]("changes.diff")
INSPECT = Op[OnHostPath, HostFacts]("overlays.inspect")
# Sends `progress` events, which count entries.
FILL = Op[Fill, None]("overlays.fill")
# The helper keeps what it finds, for `BRING_IN`. That takes the overlay's mount, if it lies on a stored copy.
SCAN_HOST = Op[OnOverlay, HostChanges]("overlays.scan_host")
BRING_IN = Op[BringIn, SyncReport]("overlays.bring_in")
REVIEW = Op[Select, ReviewReport]("overlays.review")
# Takes a pipe to write the patch to.
WRITE_PATCH = Op[Select, None]("patching.write")
APPLY = Op[Apply, ApplyReport]("overlays.apply")
# Finish or undo the step at which an apply was cut short.
RECOVER_APPLY = Op[OnOverlay, None]("overlays.recover")
ADOPT = Op[Adopt, None]("overlays.adopt")
