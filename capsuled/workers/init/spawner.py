"""Turning a request into a process: its user, environment, directory and program.

Runs in the init, which takes the ids of the command's user for the spawn itself.
"""

import errno
import json
import os
import resource

from ...link.events import SpawnReport, SpawnStep
from ...link.failures import Failure, errno_name, explain, printable
from ...link.init_messages import Spawn, Ulimits
from ...linux.descriptors import closing
from ...linux.process import CLONE_NEWCGROUP, unshare
from ...linux.spawn import posix_spawn
from ..accounts import Account
from ..identity import Identities
from ..serving import Request
from . import scratch, shell_scripts, shells
from .sockets import Sockets

SHELLS = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/usr/bin/sh")
# The kernel takes at most 128 KiB in one argument, and a character is at most four bytes.
LONGEST_ARGUMENT = 32_000
FIRST_FOR_THE_OOM_KILLER = b"1000"


class SpawnError(Exception):
    """A command could not start. `report` tells the daemon at which step, and why."""

    def __init__(self, step: SpawnStep, context: str, cause: BaseException) -> None:
        reason = cause.strerror if isinstance(cause, OSError) and step != "user" else explain(cause)
        self.report: SpawnReport = {
            "step": step,
            "errno": errno_name(cause),
            "message": printable(f"{context}{reason}"),
        }


def _find_program(name: str, path: str) -> str:
    """Search a `PATH` for a program, as a shell does."""
    if "/" in name:
        return name
    problem = errno.ENOENT
    for folder in path.split(":"):
        candidate = f"{folder or '.'}/{name}"
        if os.access(candidate, os.F_OK) and not os.path.isdir(candidate):
            if os.access(candidate, os.X_OK):
                return candidate
            problem = errno.EACCES
    raise OSError(problem, "not found on the PATH" if problem == errno.ENOENT else os.strerror(problem))


class Spawner:
    """Starts processes, and holds the defaults that all of a capsule's commands share."""

    def __init__(self, identities: Identities, oom_score: int, sockets: Sockets) -> None:
        self.identities = identities
        self.user = "0"
        self.directory = "/"
        self.variables: dict[str, str] = {}
        self.network_variables: dict[str, str] = {}
        # By the name of its mount: whose commands get it, the variable's name and its value.
        self.secrets: dict[str, tuple[int, str, str]] = {}
        self.shells: dict[str, shells.Shell] = {}
        self.scratch = scratch.Scratch()
        self.sockets = sockets
        self._ulimits: dict[int, tuple[int, int]] = {}
        self._mark: int | None = None
        self._oom_score = oom_score
        self._own_score = os.read(oom_score, 16)

    def take_mark(self) -> int:
        """Return a descriptor of the cgroup namespace that the next child will inherit, and that marks its tree.

        The caller holds it open while the mark matters, since the kernel reuses a namespace's number.
        """
        self.renew_mark()
        mark = self._mark
        self._mark = None
        assert mark is not None
        return mark

    def renew_mark(self) -> None:
        """Enter a new cgroup namespace for the next command, unless an unused one is ready.

        It is called right after each spawn, so that the next command does not wait for it.
        """
        if self._mark is None:
            unshare(CLONE_NEWCGROUP)
            self._mark = os.open("/proc/self/ns/cgroup", os.O_RDONLY)

    def set_ulimits(self, request: Request[Ulimits, None]) -> None:
        for name, asked in request.fields["limits"].items():
            number = getattr(resource, f"RLIMIT_{name.upper()}")
            most = resource.getrlimit(number)[1] % 2**64
            soft, hard = (min(value % 2**64, most) for value in asked)
            soft, hard = (resource.RLIM_INFINITY if value >= 2**63 else value for value in (min(soft, hard), hard))
            self._ulimits[number] = soft, hard
        request.reply()

    def _start_limited(self, launch: Launch, streams: tuple[int, ...] | str) -> int:
        """Start a process from a fork that has taken the limits, since we could not raise ours again.

        The fork ends at once, which makes the process our child.
        """
        reading, writing = os.pipe()
        with closing(reading):
            with closing(writing):
                if (fork := os.fork()) == 0:
                    try:
                        for number, limits in self._ulimits.items():
                            resource.setrlimit(number, limits)
                        os.write(writing, b"%d" % launch.start(streams))
                    except SpawnError as error:
                        os.write(writing, json.dumps(error.report).encode())
                    finally:
                        os._exit(0)
            os.waitpid(fork, 0)
            outcome = json.loads(os.read(reading, 65536).decode() or "null")
        if isinstance(outcome, int):
            return outcome
        failure = SpawnError(
            "program", "cannot start it within its ulimits: ", OSError(errno.EINVAL, "they are too low")
        )
        failure.report = outcome or failure.report
        raise failure

    def spawn(self, launch: Launch, streams: tuple[int, ...] | str, *, for_packages: bool) -> int:
        """Start a process as its user, first in line for the OOM killer, and return its pid."""
        if for_packages:
            with self.sockets.package_network():
                return self.spawn(launch, streams, for_packages=False)
        os.write(self._oom_score, FIRST_FOR_THE_OOM_KILLER)
        try:
            self.identities.enter(launch.account)
            return self._start_limited(launch, streams) if self._ulimits else launch.start(streams)
        finally:
            self.identities.leave()
            os.write(self._oom_score, self._own_score)
            os.chdir("/")


class Launch:
    """One command, resolved against the capsule as it is when the command starts."""

    def __init__(self, spawner: Spawner, request: Spawn) -> None:
        self._spawner = spawner
        self._request = request
        self.account = self._find_account(request["user"] or spawner.user)
        self._files: list[str] = []
        self._shell = spawner.shells.setdefault(request["shell"], shells.Shell()) if request["shell"] else None
        if request["directory"] is None and self._shell and self._shell.directory:
            self._directory = self._shell.directory
        else:
            joined = os.path.join(spawner.directory, request["directory"] or "")
            self._directory = joined.removesuffix("/.").rstrip("/") or "/"
        self._environment = self._build_environment()
        if request["argv"] is None:
            self._program, self._argv = self._build_shell_line()
        else:
            # `start` searches for the program, as the command's user.
            self._program = ""
            self._argv = request["argv"]

    def _find_account(self, user: str) -> Account:
        try:
            account = self._spawner.identities.find(user)
        except (Failure, OSError) as error:
            raise SpawnError("user", "", error) from error
        if account.uid == 0 and self._request["deny_root"]:
            raise SpawnError("policy", "", Failure(f"user {user!r} is root"))
        return account

    def _build_environment(self) -> dict[str, str]:
        name, uid, _, _, home = self.account
        environment = {"HOME": home, "USER": name, "LOGNAME": name, **self._spawner.variables}
        environment.update(self._spawner.network_variables)
        if self._request["terminal"]:
            environment.setdefault("TERM", "xterm-256color")
        if self._shell:
            environment["PWD"] = self._directory
        for owner, variable, value in self._spawner.secrets.values():
            if owner == uid:
                environment[variable] = value
        if self._shell and self._request["argv"]:
            merged = environment | self._shell.exported
            environment = {name: value for name, value in merged.items() if value is not None}
        environment.update(self._request["variables"])
        return environment

    def _build_shell_line(self) -> tuple[str, list[str]]:
        """Return the shell's path and the arguments that make it run the command's text."""
        program = next((path for path in SHELLS if os.access(path, os.X_OK)), "/bin/sh")
        name = program.rpartition("/")[2]
        text = self._request["text"] or ""
        if self._shell:
            script = self._shell.script(text, self._request["variables"], self._keep(""), bash=name == "bash")
            dialect = shell_scripts.BASH if name == "bash" else shell_scripts.SH
            text = dialect.line.substitute(script=self._keep(script))
        elif len(text) > LONGEST_ARGUMENT:
            text = f". {self._keep(text)}"
        if text.startswith(("-", "+")):
            return program, [name, "-c", "--", text]
        return program, [name, "-c", text]

    def _keep(self, text: str) -> str:
        """Write text to a scratch file that lasts as long as the command, and return its path."""
        self._files.append(self._spawner.scratch.write(self.account, text))
        return self._files[-1]

    def start(self, streams: tuple[int, ...] | str) -> int:
        """Enter the directory, start the program and return its pid.

        The caller has taken the ids of the command's user, so the kernel checks both steps against that user's rights.
        """
        try:
            os.chdir(self._directory)
        except OSError as error:
            if self._shell and self._request["directory"] is None:
                self._shell.directory = None
            raise SpawnError("directory", f"cannot enter directory {self._directory}: ", error) from error
        program = self._program
        if self._shell:
            os.umask(self._shell.umask)
        try:
            program = program or _find_program(self._argv[0], self._environment.get("PATH", os.defpath))
            return posix_spawn(program, self._argv, self._environment, streams)
        except OSError as error:
            if error.errno == errno.ENOENT and os.path.exists(program):
                error.strerror = "its `#!` interpreter or its loader is missing"
            elif error.errno == errno.ENOENT and self._program:
                error.strerror = "the image has no shell; give a program and its arguments"
            elif error.errno == errno.EAGAIN:
                error.strerror = "the capsule has reached its limit of processes"
            raise SpawnError("program", f"cannot run {self._argv[0]}: ", error) from error
        finally:
            if self._shell:
                os.umask(shells.UMASK)

    def finish(self, *, keep_state: bool) -> None:
        """Delete the scratch files. With `keep_state`, the named shell first takes the state that the command saved."""
        if self._shell and self._files and keep_state:
            own = self._request["variables"]
            before = self._shell.directory
            self._shell.load(self._files[0], self._environment, own, bash=self._argv[0] == "bash")
            if self._request["directory"] and self._shell.directory == self._directory:
                # Like its variables, a command's directory is for it alone.
                self._shell.directory = before
        if self._files:
            scratch.remove(self._files)
