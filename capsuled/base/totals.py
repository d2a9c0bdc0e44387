"""Counts of what has ended since the daemon started, for its metrics."""

import collections
import dataclasses


@dataclasses.dataclass
class Totals:
    # By the reason for their end, and by their last status.
    commands: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    capsules: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    output_bytes: int = 0
