"""Finds the project in which the user stands, and its capsule."""

import contextlib
import os
import pwd
import re
import zlib
from typing import NamedTuple

from ...blocking import Client
from ...locations import default_state
from ...wire.capsules import CapsuleSummary
from ...wire.errors import Denied, NotFound

SETTINGS_FILE = "capsule.toml"
LABEL = "capsuled.project"
PROJECT_MOUNT = "project"
# The git folder of a linked worktree or a submodule, which lies outside it.
GIT_MOUNT = "git"
TOOL_PREFIX = "tool-"


def is_within(path: str, folder: str) -> bool:
    """Say whether an absolute path is at or beneath another."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def short_hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def plain_name(path: str) -> str:
    """Make a name for a capsule or a mount from the last part of a path."""
    return re.sub(r"[^A-Za-z0-9_.-]", "-", os.path.basename(path)).lstrip(".-")[:40] or "folder"


def home() -> str:
    return os.path.normpath(os.path.expanduser("~"))


def holds_a_home(folder: str) -> bool:
    """Say whether a folder is the user's home or lies above it, by `HOME` or by the user's account."""
    homes = [home()]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    return any(is_within(os.path.realpath(each), os.path.realpath(folder)) for each in homes)


class Project(NamedTuple):
    # The repository's top or, outside one, the current folder.
    top: str

    @property
    def name(self) -> str:
        return f"{plain_name(self.top)}-{short_hash(self.top)}"

    def state_file(self, name: str) -> str:
        """Return the path of a file in which the CLI remembers something of this project."""
        folder = os.path.join(default_state(), "projects", self.name)
        os.makedirs(folder, 0o700, exist_ok=True)
        return os.path.join(folder, name)

    def find_capsule(self, client: Client) -> CapsuleSummary | None:
        """Find its capsule, live or ended. A fork of that has its label too, but no name."""
        with contextlib.suppress(NotFound):
            if (found := client.capsule(self.name).get()).labels.get(LABEL) == self.top:
                return found
        labelled = client.capsules(labels={LABEL: self.top})
        return next((each for each in labelled if each.name and each.owner == os.geteuid()), None)


def find_project() -> Project:
    """Return the project in which the user stands. The home folder and those above it are refused."""
    here = folder = os.getcwd()
    if holds_a_home(here):
        raise Denied(f"{here} holds your home folder, and so your credentials; go into a project's folder first")
    while not os.path.lexists(f"{folder}/.git") and folder != "/":
        folder = os.path.dirname(folder)
    # A repository of the home's dotfiles is no project.
    return Project(here if holds_a_home(folder) else folder)
