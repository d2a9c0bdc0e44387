"""Putting entries into a capsule's queue, each of them once."""

from collections.abc import Callable

from capsule_client.wire.errors import Conflict
from capsule_client.wire.results import OperationType

from ..commands.entry import Entry
from ..commands.process import Process
from ..commands.record import Private, Record
from .capsule import Capsule
from .operations import mounts, packages, secrets, terminate, users

KINDS: dict[OperationType, Callable[[Capsule, Record, int], Entry]] = {
    "Command": Process,
    "AddUser": users.AddUser,
    "RemoveUser": users.RemoveUser,
    "InstallPackage": packages.PackageOperation,
    "RemovePackage": packages.PackageOperation,
    "MountSecret": secrets.MountSecret,
    "UnmountSecret": secrets.UnmountSecret,
    "MountVfs": mounts.MountVfs,
    "UnmountVfs": mounts.UnmountVfs,
    "Terminate": terminate.Termination,
}


def _original(capsule: Capsule, record: Record) -> Entry | None:
    rows = capsule.services.entry_table.find(capsule.record.owner, record.id)
    if not rows:
        return None
    if rows[0].record is None:
        raise Conflict(f"id {record.id} has run, and its record has passed the retention of output")
    if rows[0].capsule != capsule.number:
        raise Conflict(
            f"id {record.id} was used in another capsule, perhaps of this name; commands.wait has its result"
        )
    original = capsule.load_entry(rows[0].number, rows[0].record)
    if original.record.fingerprint == record.fingerprint:
        return original
    raise Conflict(f"id {record.id} was used for a request with other parameters; use a new id")


def build(capsule: Capsule, record: Record, private: Private | None = None) -> Entry:
    entry = Process(capsule, record, 0, private) if private else KINDS[record.operation](capsule, record, 0)
    entry.check()
    if record.operation != "Terminate":
        capsule.services.quotas.check(capsule.record.owner, "queued_commands")
        capsule.services.quotas.check(capsule.record.owner, "queued_bytes", entry.weight)
    return entry


def admit(capsule: Capsule, record: Record, private: Private | None = None) -> Entry:
    """The new entry, or the original if the request is a repeat."""
    if original := _original(capsule, record):
        return original
    if record.operation == "Terminate" and capsule.record.ending and not capsule.record.ended:
        # It joins an end that is under way.
        entry = build(capsule, record)
        capsule.admit(entry)
        entry.start()
        return entry
    capsule.refuse_if_ending()
    entry = build(capsule, record, private)
    capsule.admit(entry)
    return entry
