"""The methods that queue one entry and answer it at once."""

from typing import ClassVar

from .base import Identifier, Name, OnCapsule, Text, Uuid, Word
from .results import CapsuleProcessCommand, OperationType
from .settings import MountMode, PackageName, UserName
from .times import Timespan

DEFAULT_DURATION = "00:05:00"


class Queued(OnCapsule[CapsuleProcessCommand], kw_only=True):
    operation: ClassVar[OperationType]
    # The parameter that names what it acts on.
    subject: ClassVar[str] = ""
    id: Uuid | None = None
    maximum_duration: Timespan | None = None


class Exec(Queued):
    """Queue shell text."""

    method = "capsuleRuns.exec"
    operation = "Command"
    command: Text
    arguments: list[Text] | None = None
    run_as_user: Word | None = None
    is_async: bool = False


class Terminate(Queued):
    """Stop every process and end the capsule: at once, or with `drain` after every earlier entry."""

    method = "capsuleRuns.terminate"
    operation = "Terminate"
    drain: bool = False


class AddUser(Queued):
    """Add a user, or set whom an existing one may act as through sudo. Its own name alone takes sudo away."""

    method = "capsuleRuns.addUser"
    operation = "AddUser"
    subject = "username"
    username: UserName
    sudo_as_users: list[UserName] = []


class RemoveUser(Queued):
    """Remove a user and kill its processes. Its files stay."""

    method = "capsuleRuns.removeUser"
    operation = "RemoveUser"
    subject = "username"
    username: UserName


class InstallPackage(Queued):
    """Install a package with the image's apt, apk or dnf."""

    method = "capsuleRuns.installPackage"
    operation = "InstallPackage"
    subject = "packageName"
    package_name: PackageName


class RemovePackage(Queued):
    """Remove a package."""

    method = "capsuleRuns.removePackage"
    operation = "RemovePackage"
    subject = "packageName"
    package_name: PackageName


class MountSecret(Queued):
    """Show a secret as a file in memory, and perhaps as a variable."""

    method = "capsuleRuns.mountSecret"
    operation = "MountSecret"
    subject = "mountName"
    mount_name: Name
    secret_name: Name
    user: Word | None = None
    variable: Identifier | None = None
    redact: bool = True


class UnmountSecret(Queued):
    """Take a secret away. It stays masked."""

    method = "capsuleRuns.unmountSecret"
    operation = "UnmountSecret"
    subject = "mountName"
    mount_name: Name


class MountVfs(Queued):
    """Mount a volume or a host folder."""

    method = "capsuleRuns.mountVfs"
    operation = "MountVfs"
    subject = "mountName"
    mount_name: Name
    volume: Name | None = None
    host_path: Word | None = None
    mode: MountMode | None = None
    target: Word | None = None
    as_host_root: bool = False


class UnmountVfs(Queued):
    """Unmount. An overlay's changes can still be applied, until its name is used again."""

    method = "capsuleRuns.unmountVfs"
    operation = "UnmountVfs"
    subject = "mountName"
    mount_name: Name
