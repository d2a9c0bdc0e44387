"""Which of a host folder's entries are kept from the capsule."""

import os

from ....link.overlay_messages import HideRules
from .content import digest_bytes
from .git.ignoring import Ignores, Patterns
from .paths import above


class Hiding:
    """Applies a mount's `hide` and `hideIgnored`, and collects what they hide."""

    def __init__(self, rules: HideRules, ignores: Ignores, once_ignored: set[str]) -> None:
        """`once_ignored` has the files that were hidden for being ignored before, and is added to."""
        self._once_ignored = once_ignored
        self._always = Patterns(rules["always"])
        self._if_ignored = Patterns(rules["if_ignored"])
        self._ignores = ignores
        self.has_rules = bool(rules["always"] or rules["if_ignored"])
        # Differs for other rules.
        self.key = digest_bytes(os.fsencode(repr((rules["always"], rules["if_ignored"]))))
        self.hidden: set[str] = set()

    def may_hide(self, path: str, is_folder: bool) -> bool:
        """Say whether the rules hide an entry, or would if git ignored it."""
        if not self.has_rules:
            return False
        verdict = self._always.match(path, is_folder)
        return not is_folder and bool(self._if_ignored.match(path, False)) if verdict is None else verdict

    def hides(self, path: str, is_folder: bool) -> bool:
        """Say whether an entry that `may_hide` is hidden. Outside a repository, nothing marks it as safe to show."""
        if not self._always.match(path, is_folder):
            if not (path in self._once_ignored or not self._ignores.is_in_checkout(path) or self._ignores.has(path)):
                return False
            self._once_ignored.add(path)
        self.hidden.add(path)
        return True

    def covers(self, path: str) -> bool:
        """Say whether a path is at or beneath one that was found to be hidden."""
        return path in self.hidden or not self.hidden.isdisjoint(above(path))
