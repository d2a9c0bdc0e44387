"""One call's use of a project's capsule: starting or finding it, giving it the call's access, and taking that back."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

import msgspec

from ...blocking import Capsule, Client
from ...wire.capsules import CapsuleSummary
from ...wire.changes import SyncChanges
from ...wire.errors import CapsuleError, Conflict, InvalidParams
from ...wire.settings import Limits, Policy
from .. import new_capsule, overlays
from ..output import complain
from ..parser import Arguments, Parser
from . import surroundings
from .access import Access, asked_for, differences, other_mounts, project_mount, set_mounts, set_secrets_and_network
from .locating import LABEL, PROJECT_MOUNT, SETTINGS_FILE, Project, find_project, home, is_within
from .surroundings import CERTIFICATE_VARIABLES, PERSONAL_VARIABLES, TOOL_VARIABLES, Surroundings


class Furnished(msgspec.Struct):
    """What the last call gave the project's capsule, and that the daemon does not show."""

    capsule: str
    started: str | None
    limits: Limits
    policy: Policy
    git_files: dict[str, str]


def declare(parser: Parser) -> None:
    """Add the options that only a project's capsule has."""
    add = parser.add_argument_group("the project").add_argument
    add("--hide", metavar="PATTERN", action="append", default=[], help="keep these files from the capsule too")
    add("--show", metavar="PATTERN", action="append", default=[], help="let it see these, such as .env")


def _current_surroundings(project: Project) -> Surroundings:
    """Return the surroundings as they were last found, or survey them again if anything that matters has changed."""
    environment = surroundings.variables(TOOL_VARIABLES + CERTIFICATE_VARIABLES) | {"HOME": home()}
    path = project.state_file("surroundings")
    known = surroundings.load(path, Surroundings)
    if known and known.is_current(environment):
        return known
    from .surveying import survey  # Rarely needed, and slow to import.

    surroundings.save(path, found := survey(project, environment))
    return found


def _with_what_was_hidden(project: Project, options: list[str]) -> list[str]:
    """Add the patterns that `capsule.toml` once hid. An older commit or a capsule's edit must not show those."""
    path = project.state_file("hidden")
    before = surroundings.load(path, list[str]) or []
    now = list(dict.fromkeys(before + [option for option in options if option.startswith("--hide=")]))
    if now != before:
        surroundings.save(path, now)
    return [option for option in now if option not in options] + options


def has_running_call(project: Project) -> bool:
    with open(project.state_file("running"), "a") as running, contextlib.suppress(BlockingIOError):
        fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


class Visit:
    """A call in a project. `arguments` are those of its `capsule.toml`, and then those of the command line."""

    def __init__(self, client: Client, given: Arguments) -> None:
        self._client = client
        self._project = project = find_project()
        from_file = []
        if os.path.lexists(f"{project.top}/{SETTINGS_FILE}"):
            from .settings_file import SettingsFile  # Slow to import.

            file = SettingsFile(project)
            file.check(given.parser)
            from_file = [str(option) for option in file.options]
        from_file = _with_what_was_hidden(project, from_file)
        usual = given.parser.parse_all(from_file)
        self.arguments = given.parser.parse_all([*from_file, *given.argv]) if from_file else given
        self._given_variables = dict(given.env)
        self._variables = dict(usual.env) | self._given_variables
        self._access = asked_for(project, self.arguments)
        # What the capsule is left with between calls.
        self._usual = asked_for(project, usual)
        self._around = _current_surroundings(project)
        self._is_on_host = self.arguments.image == "host"

    @property
    def asks_for_more(self) -> bool:
        """Whether the command line gives the call something that must not outlast it."""
        return self._access != self._usual or bool(self._given_variables)

    @property
    def directory(self) -> str:
        return os.path.normpath(os.path.join(os.getcwd(), self.arguments.workdir or ""))

    @property
    def variables(self) -> dict[str, str]:
        """The variables of the call's commands."""
        # With a secret that is filled in, the daemon names certificates that include the gateway's.
        certificates = CERTIFICATE_VARIABLES * (not any(secret.hosts for secret in self._access.secrets))
        names = PERSONAL_VARIABLES + (TOOL_VARIABLES + certificates) * self._is_on_host
        return surroundings.variables(names) | self._variables

    def name(self, path: str) -> str:
        return os.path.relpath(path) if is_within(path, self._project.top) else path

    @contextlib.contextmanager
    def entered(self) -> Iterator[Capsule]:
        """Provide the project's capsule, in step with the host and with the access that this call asks for."""
        # One call at a time prepares the capsule, and each holds a share of the other lock while it runs.
        with (
            open(self._project.state_file("preparing"), "a") as preparing,
            open(self._project.state_file("running"), "a") as running,
        ):

            def is_alone() -> bool:
                fcntl.flock(preparing, fcntl.LOCK_EX)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                return False

            try:
                capsule = self._prepare(is_alone=is_alone())
                fcntl.flock(running, fcntl.LOCK_SH)
                fcntl.flock(preparing, fcntl.LOCK_UN)
                yield capsule
            finally:
                if self._access != self._usual and is_alone():
                    self._take_back()

    def _take_back(self) -> None:
        """Take away what only this call asked for. If that fails, the next call does it or refuses to run."""
        with contextlib.suppress(CapsuleError):
            if (found := self._project.find_capsule(self._client)) and found.status == "Running":
                capsule = self._adjust(found, self._usual, is_alone=True)
                self._sync(capsule, self._usual, is_quiet=True)

    def _prepare(self, *, is_alone: bool) -> Capsule:
        arguments = self.arguments
        found = self._project.find_capsule(self._client)
        if found is None:
            capsule = self._start()
        else:
            self._refuse_another_kind(found)
            if is_alone and differences(found, self._usual):
                self._stop_abandoned(found)
            capsule = self._adjust(found, self._access, is_alone=is_alone)
            for user in (each for each in arguments.add_user if each.username not in found.created_users):
                capsule.add_user(user.username, user.sudo_as_users)
            for package in (each for each in arguments.install if each not in found.installed_packages):
                capsule.install_package(package)
            new_capsule.publish_ports(capsule, arguments)
        self._sync(capsule, self._access)
        return capsule

    def _stop_abandoned(self, found: CapsuleSummary) -> None:
        """Stop what is still running of a call that asked for more, and was killed before it could take that back."""
        for entry in self._client.capsule(found.id).get().commands:
            if entry.status == "Running" and entry.operation_type == "Command":
                self._client.command(entry.id).cancel()

    def _own_variables(self) -> dict[str, str]:
        """Return the variables that the capsule keeps, for commands that come by `capsule exec`."""
        return surroundings.variables(["PATH"] * self._is_on_host)

    def _start(self) -> Capsule:
        project = self._project
        access = self._access
        options = new_capsule.start_options(self.arguments)
        options["name"] = self.arguments.name or project.name
        options["labels"] = {**options["labels"], LABEL: project.top}
        options["default_user"] = None
        options["directory"] = project.top
        options["home"] = home()
        options["variables"] = self._own_variables()
        options["network"] = access.network
        others = other_mounts(access, self._around, with_tools=self._is_on_host)
        options["mounts"] = [project_mount(project, access, self._around), *others]
        capsule = new_capsule.start_capsule(self._client, self.arguments, options)
        self._furnish(capsule, capsule.get(), access, None)
        return capsule

    def _refuse_another_kind(self, found: CapsuleSummary) -> None:
        """Refuse what only a new capsule can have. A call that does not name these takes the capsule as it is."""
        arguments = self.arguments
        self._is_on_host = found.image == "host"
        has = {
            "--image": found.image,
            "--name": found.name,
            "--disk": found.limits.disk_bytes,
            "--hostname": found.hostname,
        }
        asked = {
            "--image": arguments.image != "host" and arguments.image,
            "--name": arguments.name,
            "--disk": arguments.disk,
            "--hostname": arguments.hostname,
        }
        for option, value in asked.items():
            if value and value != has[option]:
                raise InvalidParams(f"this project's capsule was started with another {option}; `capsule rm` it first")

    def _furnish(self, capsule: Capsule, found: CapsuleSummary, access: Access, last: Furnished | None) -> None:
        """Write git's settings into the capsule's home if they have changed, and note what the capsule now has."""
        around = self._around
        files = {".gitconfig": around.git_config, ".config/git/ignore": "".join(f"{line}\n" for line in around.ignore)}
        for name, text in files.items():
            if text != (last.git_files.get(name) if last else ""):
                capsule.write_file(f"{home()}/{name}", text)
        now = Furnished(found.id, found.date_started, _without_disk(access.limits), access.policy, files)
        if now != last:
            surroundings.save(self._project.state_file("furnished"), now)

    def _adjust(self, found: CapsuleSummary, access: Access, *, is_alone: bool) -> Capsule:
        """Bring a capsule that exists to this access. It is started again if it has ended, or needs another sandbox."""
        capsule = self._client.capsule(found.id)
        last = surroundings.load(self._project.state_file("furnished"), Furnished)
        last = last if last and last.capsule == found.id else None
        is_same_sandbox = last and (last.started, last.limits, last.policy) == (
            found.date_started,
            _without_disk(access.limits),
            access.policy,
        )
        unlike = differences(found, access) + ["limits or policy"] * (not is_same_sandbox)
        if unlike and not is_alone and found.status == "Running":
            raise Conflict(
                f"another call is running in this project with other {', '.join(unlike)}, and calls at one time share"
                f" their access; give the same options, or put them in {SETTINGS_FILE}"
            )
        wanted = other_mounts(access, self._around, with_tools=self._is_on_host)
        if (
            found.status != "Running"
            or not is_same_sandbox
            or (found.network.mode == "full") != (access.network.mode == "full")
        ):
            capsule.terminate()
            kept = [mount.mount_name for mount in found.virtual_file_system_mounts if mount in wanted]
            limits = msgspec.structs.replace(access.limits, disk_bytes=found.limits.disk_bytes)
            capsule.resume(
                forget_variables=True,
                variables=self._own_variables(),
                network=access.network,
                limits=limits,
                policy=access.policy,
                keep_mounts=[PROJECT_MOUNT, *kept],
            )
            found = capsule.get()
        self._furnish(capsule, found, access, last)
        set_mounts(capsule, found, wanted, is_alone=is_alone)
        set_secrets_and_network(capsule, found, access)
        return capsule

    def _sync(self, capsule: Capsule, access: Access, *, is_quiet: bool = False) -> None:
        """Bring in the host's changes, and say what is hidden and what both sides have changed."""
        call = SyncChanges(capsule.id, PROJECT_MOUNT, skip_ignored=True, hide=access.hide, ignore=self._around.ignore)
        synced = self._client.call(call)
        for mount in other_mounts(access, self._around, with_tools=False):
            if mount.mode == "overlay" and mount.host_path:
                synced.conflicts += capsule.sync_changes(mount.mount_name, skip_ignored=True).conflicts
        exposed = [path for path in synced.conflicts if any(is_within(path, hidden) for hidden in synced.hidden)]
        if exposed:
            raise Conflict(
                f"cannot hide {overlays.first_few(map(self.name, exposed))}, which the capsule has changed; take that"
                " with `capsule apply --only PATH`, drop it with `capsule sync --prefer-host PATH`, or give --show"
            )
        if synced.hidden and not is_quiet:
            complain(f"hidden: {overlays.first_few(map(self.name, synced.hidden))} (--show shows a file)")
        for checkout in synced.checkouts * (not is_quiet):
            if not checkout.follows:
                complain(overlays.checkout_line(checkout, "the capsule"))
        if synced.conflicts and not is_quiet:
            paths = overlays.first_few(map(self.name, synced.conflicts))
            complain(f"changed on both sides, and kept as the capsule has them: {paths}")


def _without_disk(limits: Limits) -> Limits:
    return msgspec.structs.replace(limits, disk_bytes=None)
