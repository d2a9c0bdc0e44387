"""Every operation: its request, and the entry that carries it out. The RPC methods and recovery both follow this."""

from collections.abc import Callable

from capsule_client.wire import operations as wire

from ...commands.entry import Entry
from ...commands.output.output import Output
from ...commands.record import EntryRecord
from ..capsule import Capsule
from . import mounts, packages, secrets, terminate, users
from .base import OperationParts

OPERATIONS: dict[type[wire.Queued], Callable[[EntryRecord, Output, Capsule, OperationParts], Entry]] = {
    wire.AddUser: users.AddUserOperation,
    wire.RemoveUser: users.RemoveUserOperation,
    wire.InstallPackage: packages.PackageOperation,
    wire.RemovePackage: packages.PackageOperation,
    wire.MountSecret: secrets.MountSecretOperation,
    wire.UnmountSecret: secrets.UnmountSecretOperation,
    wire.MountVfs: mounts.MountOperation,
    wire.UnmountVfs: mounts.UnmountOperation,
    wire.Terminate: terminate.TerminateOperation,
}
# By the `operationType` that a record stores.
BY_TYPE = {request.operation: entry for request, entry in OPERATIONS.items()}
