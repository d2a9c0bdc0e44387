"""The methods that add one entry to a capsule's queue, and answer that entry at once."""

from typing import ClassVar

from .base import Identifier, Name, OnCapsule, Text, Uuid, Word
from .results import CapsuleProcessCommand, OperationType
from .settings import MountMode, PackageName, Patterns, SecretHosts, UserName
from .times import Timespan

DEFAULT_DURATION = "00:05:00"


class Queued(OnCapsule[CapsuleProcessCommand], kw_only=True):
    """The base of requests that add one entry to a capsule's queue."""

    operation: ClassVar[OperationType]
    # The parameter that names what it acts on.
    subject: ClassVar[str] = ""
    id: Uuid | None = None
    """A UUID for the entry, which makes the request safe to repeat. By default the daemon picks one."""
    maximum_duration: Timespan | None = None
    """Stop it this long after it starts. The default is five minutes, or no limit for a terminate."""


class Exec(Queued):
    """Queue shell text."""

    method = "capsuleRuns.exec"
    operation = "Command"
    command: Text
    """Shell text for `bash -c`, or for `sh -c` where there is no bash."""
    arguments: list[Text] | None = None
    """Words that are quoted and added to the end of the text."""
    run_as_user: Word | None = None
    """The user to run as; by default, the capsule's default user."""
    is_async: bool = False
    """Let the next entry start without waiting for this one to end."""


class Terminate(Queued):
    """Stop every process and end the capsule: at once, or with `drain` after every earlier entry."""

    method = "capsuleRuns.terminate"
    operation = "Terminate"
    drain: bool = False
    """Let every earlier entry of the queue end first."""


class AddUser(Queued):
    """Add a user, or set whom an existing one may act as through sudo."""

    method = "capsuleRuns.addUser"
    operation = "AddUser"
    subject = "username"
    # These are the fields of `settings.User`, which describes them.
    username: UserName
    sudo_as_users: list[UserName] = []


class RemoveUser(Queued):
    """Remove a user and kill its processes. Its files stay."""

    method = "capsuleRuns.removeUser"
    operation = "RemoveUser"
    subject = "username"
    username: UserName
    """The user to remove."""


class InstallPackage(Queued):
    """Install a package with the image's apt, apk or dnf."""

    method = "capsuleRuns.installPackage"
    operation = "InstallPackage"
    subject = "packageName"
    package_name: PackageName
    """The package, perhaps with a version, as the image's package manager writes it."""


class RemovePackage(Queued):
    """Remove a package."""

    method = "capsuleRuns.removePackage"
    operation = "RemovePackage"
    subject = "packageName"
    package_name: PackageName
    """The package, as the image's package manager names it."""


class MountSecret(Queued):
    """Mount a stored secret as a file in memory, and perhaps set it as a variable too."""

    method = "capsuleRuns.mountSecret"
    operation = "MountSecret"
    subject = "mountName"
    # These are the fields of `settings.SecretMount`, which describes them.
    mount_name: Name
    secret_name: Name
    user: Word | None = None
    variable: Identifier | None = None
    redact: bool = True
    hosts: SecretHosts = []


class UnmountSecret(Queued):
    """Remove a secret's file and variable from the capsule. Its value stays masked in output."""

    method = "capsuleRuns.unmountSecret"
    operation = "UnmountSecret"
    subject = "mountName"
    mount_name: Name
    """The name that the secret was mounted under."""


class MountVfs(Queued):
    """Mount a volume, or a folder or file of the host's."""

    method = "capsuleRuns.mountVfs"
    operation = "MountVfs"
    subject = "mountName"
    # These are the fields of `settings.Mount`, which describes them.
    mount_name: Name
    volume: Name | None = None
    host_path: Word | None = None
    mode: MountMode | None = None
    target: Word | None = None
    as_host_root: bool = False
    own_copy: bool = False
    hide: Patterns = []
    hide_ignored: Patterns = []
    hide_git_logins: bool = False
    ignore: Patterns = []
    populate: bool = False
    keep_changes: bool = False
    """If the same overlay was unmounted under this name, mount that again as it was, with its changes."""


class UnmountVfs(Queued):
    """Unmount a volume or a host folder. An overlay's changes can still be applied, until its name is used again."""

    method = "capsuleRuns.unmountVfs"
    operation = "UnmountVfs"
    subject = "mountName"
    mount_name: Name
    """The name that it was mounted under."""
