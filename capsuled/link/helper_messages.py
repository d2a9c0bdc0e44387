"""What all requests to helpers share, and those for chores. The daemon and its helpers are always of one version.

Paths are relative to the state folder.
"""

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from .ops import Op

# A caller's uid, gid and groups. None stands for the helper's own, which without root are the only caller's.
CallerIds = tuple[int, int, list[int]] | None
# A capsule's folder, and the size of the filesystem that is mounted on it.
Disks = Sequence[tuple[str, int]]
# Of some output: its size, lines and hash; then the bytes and the characters of stdout and stderr.
Figures = tuple[int, int, str, tuple[int, int], tuple[int, int]]
# Folders, and processes whose deleted files count too.
Group = tuple[list[str], list[int]]
Unit = Literal["bytes", "inodes"]


class OnDisks(TypedDict):
    """The field of each request that reads a capsule's folder from outside."""

    # What the helper must mount first, to see the files of capsules that have a disk limit.
    disks: NotRequired[Disks]


class DigestOutput(TypedDict):
    """Says how far to count a command's output."""

    end: int
    # Whether to offer the core to others between small steps.
    give_way: bool


class DeleteFolders(OnDisks):
    """The folders to delete, with all that they hold."""

    paths: list[str]


class Measure(OnDisks):
    """Groups whose use of the disk to measure. What has changed after `since` counts as recent."""

    groups: list[Group]
    unit: Unit
    since: int
    # How long to work before replying.
    seconds: float


class OomScores(TypedDict):
    """New values for the `oom_score_adj` of some processes."""

    # Pairs of a pid and its score.
    scores: list[tuple[int, int]]


# Takes the output's file, and perhaps one for each stream; the packet's bytes are the new offsets at which the stream
# changes. Replies with the figures, and the number of the error that kept the streams from being copied.
DIGEST = Op[DigestOutput, tuple[Figures, int | None]]("digesting.advance")
DELETE_FOLDERS = Op[DeleteFolders, None]("removal.remove")
# Add groups and go on measuring. Replies with the index, the total and the recent part of each that is finished.
MEASURE = Op[Measure, list[tuple[int, int, int]]]("usage.measure")
SET_OOM_SCORES = Op[OomScores, None]("usage.set_oom_scores")
