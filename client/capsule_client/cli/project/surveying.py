"""Looks at the user's tools and git, for what a project's capsule needs of them. It is slow, so the result is kept."""

import os
import subprocess

from ...wire.settings import Mount
from .locating import GIT_MOUNT, Project, holds_a_home, home, is_within
from .surroundings import CERTIFICATE_VARIABLES, Surroundings, changed_at
from .toolchains import Toolchains

# What says who commits, and how files are checked out. No other setting is taken: many hold or lead to credentials.
GIT_SETTINGS = r"^(user\.(name|email)|init\.defaultbranch|core\.(autocrlf|excludesfile)|pull\.(rebase|ff))$"


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(1024 * 1024)
    except OSError:
        return ""


def _git_config(project: Project, *arguments: str) -> list[str]:
    try:
        done = subprocess.run(["git", "config", "-z", *arguments], cwd=project.top, capture_output=True)
    except FileNotFoundError:
        return []
    return done.stdout.decode(errors="replace").split("\0")[:-1]


def _outer_git_folder(project: Project) -> str | None:
    """Return the git folder of a linked worktree or a submodule, if that says too that the project is its checkout.

    The project may be a stranger's, whose `.git` could otherwise name any repository of the user's.
    """
    pointer = _text(f"{project.top}/.git") if os.path.isfile(f"{project.top}/.git") else ""
    own = os.path.realpath(os.path.join(project.top, pointer.removeprefix("gitdir:").strip()))
    if is_within(own, project.top):
        return None
    back = _text(f"{own}/gitdir").strip().removesuffix("/.git")
    back = back or "".join(_git_config(project, "--file", f"{own}/config", "core.worktree"))
    common = os.path.realpath(os.path.join(own, _text(f"{own}/commondir").strip()))
    is_its_own = back and os.path.realpath(os.path.join(own, back)) == project.top
    return common if is_its_own and not holds_a_home(common) else None


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def survey(project: Project, environment: dict[str, str]) -> Surroundings:
    """Find the mounts and the git settings that make the user's tools work in a project's capsule."""
    tools = Toolchains(project.top)
    tools.add_path(os.environ)
    tools.add_venvs()
    tools.add_whole(environment.get("TERMINFO") or f"{home()}/.terminfo")
    for path in filter(None, map(environment.get, CERTIFICATE_VARIABLES)):
        if os.path.isabs(path) and "BEGIN CERTIFICATE" in (text := _text(path)) and "PRIVATE KEY" not in text:
            tools.add_whole(path)
    # The repository's own settings are left out: they come with it, and a stranger's could name any file here.
    fields = _git_config(project, "--show-scope", "--show-origin", "--get-regexp", GIT_SETTINGS)
    rows = [row for row in zip(fields[::3], fields[1::3], fields[2::3], strict=True) if row[0] in ("system", "global")]
    settings = {key: value for key, _, value in (row[2].partition("\n") for row in rows)}
    config_home = os.environ.get("XDG_CONFIG_HOME") or f"{home()}/.config"
    ignore_file = os.path.expanduser(settings.pop("core.excludesfile", f"{config_home}/git/ignore"))
    git_folder = _outer_git_folder(project)
    mounts = tools.mounts()
    watched = {ignore_file, f"{home()}/.gitconfig", f"{config_home}/git/config", *tools.watched}
    watched.update(row[1].removeprefix("file:") for row in rows)
    return Surroundings(
        environment=environment,
        watched={path: changed_at(path) for path in watched},
        tools=mounts,
        git=Mount(GIT_MOUNT, host_path=git_folder, mode="overlay", target=git_folder, hide_git_logins=True)
        if git_folder
        else None,
        git_config="".join(f"[{key.replace('.', ']\n\t')} = {_quoted(value)}\n" for key, value in settings.items()),
        ignore=[
            line for line in _text(ignore_file).removeprefix("\ufeff").splitlines() if line.strip() and line[0] != "#"
        ],
    )
