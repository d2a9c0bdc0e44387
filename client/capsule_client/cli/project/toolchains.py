"""Finds the folders that the programs on the user's `PATH` need, and the credentials within those."""

import contextlib
import glob
import os
import re
from collections.abc import Mapping

from ...wire.settings import Mount
from .locating import TOOL_PREFIX, holds_a_home, home, is_within, plain_name, short_hash

# What the `host` image has already, and the kernel's own.
NOT_MOUNTED = re.compile(r"/(usr|s?bin|lib\w*|etc|proc|sys|dev)(/.*)?")
# Under WSL, the `PATH` has Windows' programs too.
WINDOWS = re.compile(r"/mnt/[a-z]/")
# A folder with one of these is a whole installation: conda, a venv, Python, pyenv, asdf or mise, nvm, Volta, Node, Go,
# Rust, a JDK, Homebrew and Nix.
MARKERS = """
    conda-meta pyvenv.cfg lib/python3*/os.py libexec/?*env shims/../installs nvm.sh tools/image include/node pkg/tool
    lib/rustlib lib/jvm.cfg Cellar store/.links
""".split()
# Folders in the home that many programs share, and keep their credentials in.
SHARED = (".local", ".local/share", ".local/state", ".config", ".cache")
BESIDE_BIN = ("lib", "lib64", "libexec", "include", "share")
# Where an installation has others within it, which may be links.
INNER = ("versions/*", "versions/node/*", "envs/*", "toolchains/*", "installs/*/*")
CREDENTIALS = """
    .condarc condarc condarc.d .mambarc conda-meta/state pkgs/urls* pip.conf uv.toml .pypirc .npmrc etc/npmrc .yarnrc*
    .netrc .env .env.* .envrc credentials credentials.* auth.json conf/settings.xml .git/config .git-credentials
""".split()


def _is_installation(folder: str) -> bool:
    is_conventional = os.path.basename(folder) == "node_modules" or os.path.dirname(folder) == "/opt"
    return is_conventional or any(glob.glob(marker, root_dir=folder) for marker in MARKERS)


class Toolchains:
    """Collects what to mount. No folder is taken whole unless it is a program's installation."""

    def __init__(self, project: str) -> None:
        self._project = project
        self._roots: set[str] = set()
        self._seen: set[str] = set()
        self._installations: dict[str, str | None] = {}
        # The paths whose change may change what is found.
        self.watched: set[str] = set()

    def _is_off_limits(self, path: str) -> bool:
        """Say whether a path must not be mounted as a toolchain's, by its own name or by where that leads."""
        shared = {os.path.realpath(f"{home()}/{name}") for name in SHARED}
        return any(
            holds_a_home(each) or each in shared or is_within(self._project, each) or is_within(each, self._project)
            for each in {path, os.path.realpath(path)}
        )

    def _installation_of(self, path: str) -> str | None:
        """Return the outermost installation that holds a path."""
        if path not in self._installations:
            self._installations[path] = None
            if not self._is_off_limits(path):
                outer = self._installation_of(os.path.dirname(path))
                self._installations[path] = outer or (path if os.path.isdir(path) and _is_installation(path) else None)
        return self._installations[path]

    def add_whole(self, path: str) -> None:
        """Mount a folder or file as it is, if it exists."""
        self.watched.add(path)
        if (
            path not in self._roots
            and os.path.exists(path)
            and not NOT_MOUNTED.fullmatch(path)
            and not self._is_off_limits(path)
        ):
            self._roots.add(path)
            self.add_whole(os.path.realpath(path))
            for inner in (f"{path}/{name}" for pattern in INNER for name in glob.glob(pattern, root_dir=path)):
                if os.path.islink(inner) and (installation := self._installation_of(os.path.realpath(inner))):
                    self.add_whole(installation)
            if os.path.exists(f"{path}/pyvenv.cfg"):
                self._add_program(f"{path}/bin/python")

    def _add_place(self, path: str) -> None:
        """Mount what a program, or a folder of programs, needs around it."""
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        if NOT_MOUNTED.fullmatch(path):
            return
        if installation := self._installation_of(folder):
            self.add_whole(installation)
        elif os.path.basename(folder) in ("bin", "sbin"):
            prefix = os.path.dirname(folder)
            # `pip install --user` and `npm install --global` put their libraries in the one, among much else.
            beside = ["lib"] if prefix == f"{home()}/.local" else () if self._is_off_limits(prefix) else BESIDE_BIN
            for each in (folder, *(f"{prefix}/{name}" for name in beside)):
                self.add_whole(each)
        else:
            self.add_whole(path)

    def _add_program(self, path: str) -> None:
        """Mount a program's installation, and those of each link on the way to it and of its interpreter."""
        if path in self._seen or not (os.path.isfile(path) and os.access(path, os.X_OK)):
            return
        self._seen.add(path)
        if is_within(os.path.realpath(os.path.dirname(path)), self._project):
            return
        self._add_place(path)
        if os.path.islink(path):
            self._add_program(
                os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))
            )
        elif not NOT_MOUNTED.fullmatch(path) or is_within(path, "/usr/local"):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if interpreter := re.match(rb"#! ?(/\S+)", file.read(256)):
                    self._add_program(os.path.normpath(os.fsdecode(interpreter[1])))

    def add_path(self, environment: Mapping[str, str]) -> None:
        """Add the folders on the `PATH`, and what rustup and uv manage."""
        folders = [os.path.normpath(each) for each in environment.get("PATH", "").split(":") if each.startswith("/")]
        self.watched.update(folders)
        names = set()
        for folder in dict.fromkeys(folders):
            if os.path.isdir(folder) and not self._is_off_limits(folder) and not WINDOWS.match(folder):
                self._add_place(folder)
                with contextlib.suppress(OSError):
                    for name in os.listdir(folder):
                        names.add(name)
                        self._add_program(f"{folder}/{name}")
        if names & {"rustup", "cargo"}:
            self.add_whole(environment.get("RUSTUP_HOME") or f"{home()}/.rustup")
        if "uv" in names:
            data = environment.get("XDG_DATA_HOME") or f"{home()}/.local/share"
            self.add_whole(environment.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python")

    def add_venvs(self) -> None:
        """Add the Pythons that the project's venvs were made from.

        The project may be a stranger's, so its links are followed only into an installation of Python.
        """
        self.watched.add(self._project)
        for pattern in ("*/pyvenv.cfg", "*/*/pyvenv.cfg"):
            for config in glob.glob(pattern, root_dir=self._project, include_hidden=True):
                programs = f"{self._project}/{os.path.dirname(config)}/bin"
                self.watched.add(programs)
                for path in _hops(f"{programs}/python"):
                    prefix = os.path.dirname(os.path.dirname(path))
                    if glob.glob("lib/python3*/os.py", root_dir=prefix) and not is_within(
                        os.path.realpath(prefix), self._project
                    ):
                        self.add_whole(prefix)

    def _credentials_in(self, root: str) -> list[str]:
        folders = ["", *(f"{name}/" for pattern in INNER for name in glob.glob(pattern, root_dir=root))]
        patterns = [glob.escape(folder) + name for folder in folders for name in CREDENTIALS]
        self.watched.update(os.path.dirname(f"{root}/{folder}{name}") for folder in folders for name in CREDENTIALS)
        self.watched.update(f"{root}/{pattern.partition('/*')[0]}" for pattern in INNER)
        return sorted(name for pattern in patterns for name in glob.glob(pattern, root_dir=root))

    def mounts(self) -> list[Mount]:
        """List a read-only mount for each folder that no other holds.

        Replacing a file on the host takes its cover away, so a mount's name changes with the files that it hides.
        """
        mounts = []
        for root in sorted(self._roots):
            if not any(is_within(root, other) for other in self._roots - {root}):
                hidden = self._credentials_in(root) if os.path.isdir(root) else []
                found = [os.stat(root).st_ino, *((each, os.lstat(f"{root}/{each}").st_ctime_ns) for each in hidden)]
                name = f"{TOOL_PREFIX}{plain_name(root)}-{short_hash(repr((root, found)))}"
                mounts.append(Mount(name, host_path=root, mode="readOnly", target=root, hide=hidden))
        return mounts


def _hops(path: str) -> list[str]:
    """List a path, each link that it leads through, and its end."""
    hops = [path]
    while os.path.islink(hops[-1]) and len(hops) < 40:
        hops.append(os.path.normpath(os.path.join(os.path.dirname(hops[-1]), os.readlink(hops[-1]))))
    return [*hops, os.path.realpath(path)]
