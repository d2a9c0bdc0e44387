"""Holding back what the host's git would run, and what would cost it commits.

Git takes any folder for a repository that looks like one, so these rules go by a folder's entries, not by its name.
"""

import os
import re
import stat

from .git.checkouts import checkout_at
from .git.settings import changes_a_program, parse_settings, without_logins
from .pair import Pair
from .paths import above, is_within, join, name_of, parent_of, relative
from .steps import Step

HOOK = "git would run it"
SETTINGS = "it has settings that can make git run a program"
POINTER = "it would lead git to other settings and hooks"
HISTORY = "git would drop commits because of it"
WORKTREE = "it is a worktree that was made in the capsule, of which only commits are applied"
LOGIN = "the host's has a login that the capsule never saw"
REMOVAL = "it would delete a repository or a worktree"
# The names that matter at the top of a git folder. Some filesystems ignore case.
WATCHED = re.compile(
    r"""(?:^|(?<=/))(?=(
        hooks/ | objects/(?!info/alternates) | refs/
        | (?: config | config\.worktree | commondir | shallow | info/grafts | objects | objects/info/alternates | HEAD
            | packed-refs | rebase-merge/(?:git-rebase-todo|strategy) | sequencer/(?:todo|opts) | \.git )$
    ))""",
    re.IGNORECASE | re.VERBOSE,
)
# A step of a rebase that runs a program, or a merge strategy that is not one of git's own.
RUNS = re.compile(rb"(?m)^\s*(?:x|exec)\s|^(?:\s*strategy\s*=.*/|\S*/\S*$)")
SUBMODULE_POINTER = re.compile(rb"gitdir: (?:\.\./)+\.git/modules(?:/\w[\w.-]*)+\n?")
INCLUDES = ("include.path", "includeif.path")
MOST_INCLUDES = 10


class GitGuard:
    """Marks the unsafe steps of an apply."""

    def __init__(self, pair: Pair, asked: list[str]) -> None:
        """`asked` has the paths that were named. A step is let through if one of them names what is held back."""
        self._pair = pair
        self._asked = asked

    def mark(self, steps: list[Step]) -> None:
        open_steps = [step for step in steps if step.verdict in (None, "conflict")]
        held = self._named_by_the_host(open_steps) if open_steps else {}
        for step in open_steps:
            for match in WATCHED.finditer(step.path):
                folder = step.path[: match.start()].removesuffix("/")
                held |= self._judge(step, folder, match[1].lower())
            if step.new and stat.S_ISLNK(step.new.st_mode) and self._is_at_a_git_folders_top(step.path):
                held[step.path] = POINTER
        for step in open_steps if held else ():
            for path in (step.path, *above(step.path)):
                if path in held and not self._is_asked(step, path) and not self._is_inert(step, held[path]):
                    step.verdict = "unsafe"
                    step.why = held[path]

    def _is_asked(self, step: Step, held: str) -> bool:
        return any(is_within(each, held) and is_within(step.path, each) for each in self._asked)

    @staticmethod
    def _is_inert(step: Step, why: str) -> bool:
        return why == HOOK and (step.path.endswith(".sample") or (step.makes_folder and not step.old))

    def _is_git_folder(self, folder: str) -> bool:
        """Say whether a folder has what makes git take it for its own, on both sides together."""

        def has(name: str) -> bool:
            return any(tree.look(join(folder, name)) for tree in (self._pair.copy, self._pair.host))

        return name_of(folder).lower() == ".git" or (has("HEAD") and (has("commondir") or has("objects")))

    def _is_at_a_git_folders_top(self, path: str) -> bool:
        """Say whether a link at this path could stand in for something that git reads."""
        could = name_of(path).lower() in ("hooks", "info", "objects", "refs", "modules", "worktrees", "rebase-merge")
        return self._pair.contents.is_gits(path) or (could and self._is_git_folder(parent_of(path)))

    def _judge(self, step: Step, folder: str, name: str) -> dict[str, str]:
        """Return what to hold back, and why, for a step on a name that matters in a git folder."""
        host = self._pair.host
        if name == ".git":
            is_plain = step.new is None or stat.S_ISDIR(step.new.st_mode)
            return {} if is_plain or self._points_to_a_submodule(step.path) else {step.path: POINTER}
        if not self._is_git_folder(folder):
            return {}
        if name == "hooks/":
            return {step.path[: len(join(folder, "hooks"))]: HOOK}
        if name in ("objects/", "refs/", "packed-refs"):
            # Only a repository in a folder `.git` is merged, and so is known to lose nothing.
            return {step.path: HISTORY} if step.old and not self._pair.contents.is_gits(step.path) else {}
        if name in ("head", "objects"):
            if step.new is None:
                return {folder: REMOVAL}
            # It could make a repository of settings or hooks that were applied as ordinary files.
            is_armed = host.look(join(folder, "hooks")) or changes_a_program(None, host.read(join(folder, "config")))
            return {step.path: POINTER} if is_armed and (step.makes_folder or not step.old) else {}
        if name == "commondir" and not step.old and name_of(parent_of(folder)) == "worktrees":
            return {folder: WORKTREE}
        why = self._judge_content(step, folder, name)
        return {step.path: why} if why else {}

    def _points_to_a_submodule(self, path: str) -> bool:
        pointer = self._pair.copy.read(path) or b""
        return bool(SUBMODULE_POINTER.fullmatch(pointer)) and pointer.count(b"../") <= path.count("/")

    def _judge_content(self, step: Step, folder: str, name: str) -> str | None:
        """Return the reason to hold back a file of a git folder, if what it says is one."""
        pair = self._pair
        new = pair.copy.read(step.path)
        if step.new and new is None:
            return POINTER
        if name.startswith("config"):
            old = pair.host.read(step.path)
            if old and pair.contents.hides_logins and without_logins(old) != old:
                return LOGIN
            depth = folder.count("/") + 1 if ".git/modules/" in folder else 0
            return SETTINGS if changes_a_program(old, new, depth) else None
        if new is None:
            return None
        if name.startswith(("rebase-merge", "sequencer")):
            return HOOK if RUNS.search(new) else None
        if name in ("shallow", "info/grafts"):
            return HISTORY if pair.host.look(join(folder, "HEAD")) else None
        return POINTER

    def _named_by_the_host(self, steps: list[Step]) -> dict[str, str]:
        """Find the paths in the folder that the host's settings and hooks lead to, such as that of `core.hooksPath`."""
        pair = self._pair
        new = {step.path for step in steps if step.makes_folder}
        folders = {outer for folder in {parent_of(step.path) for step in steps} - new for outer in above(f"{folder}/")}
        held: dict[str, str] = {}
        for folder in folders - new:
            if checkout := checkout_at(pair.read_on_host, os.path.normpath(f"{pair.host_path}/{folder}")):
                named = self._named_in(f"{checkout.common}/config", checkout.top)
                named |= self._named_in(f"{checkout.own}/config.worktree", checkout.top)
                for hooks in [f"{checkout.common}/hooks", *named]:
                    named |= dict.fromkeys(self._link_targets(hooks), HOOK)
                held |= {inner: why for path, why in named.items() if (inner := relative(path, pair.host_path))}
        return held

    def _named_in(self, config: str, top: str, depth: int = 0) -> dict[str, str]:
        """Find the files that a config file names, with those of the files that it includes."""
        named = {}
        for setting in parse_settings(self._pair.read_on_host(config)):
            value = re.sub(r'\s+[#;][^"]*$', "", setting.value).replace('"', "")
            if setting.key in INCLUDES:
                for included in self._places(os.path.dirname(config), value):
                    named[included] = SETTINGS
                    named |= self._named_in(included, top, depth + 1) if depth < MOST_INCLUDES else {}
            elif setting.key == "core.hookspath":
                # Husky's hooks lie in `_`, and run those of the folder above.
                named |= {path.removesuffix("/_"): HOOK for path in self._places(top, value)}
            elif not setting.is_harmless:
                paths = [
                    path for word in re.findall(r"[^\s!';&|]*[/.][^\s';&|]*", value) for path in self._places(top, word)
                ]
                named |= {path: HOOK for path in paths if not os.path.isdir(path)}
        return named

    def _places(self, start: str, path: str) -> list[str]:
        """List where a path in a setting may lead. The home is not known, but matters only if it holds the folder."""
        if path.startswith("~/"):
            return [os.path.normpath(f"{home}{path[1:]}") for home in above(self._pair.host_path)]
        return [os.path.normpath(os.path.join(start, path))]

    def _link_targets(self, hooks: str) -> list[str]:
        """List where a folder of hooks on the host leads, and each link in it."""
        with self._pair.host.rights.assumed():
            names = os.listdir(hooks) if os.access(f"{hooks}/.", os.R_OK, effective_ids=True) else []
            return [
                os.path.realpath(path) for path in (hooks, *(f"{hooks}/{n}" for n in names)) if os.path.islink(path)
            ]
