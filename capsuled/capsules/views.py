"""How a capsule is shown in answers."""

import msgspec

from capsule_client.wire.capsules import CapsuleProcess, CapsuleSummary
from capsule_client.wire.times import format_date, optional_date

from ..commands.views import queue_entry
from ..link.conventions import HOSTNAME
from ..store.tables import EntryTable
from .capsule import Capsule

NEWEST_COMMANDS = 100


def summary(capsule: Capsule) -> CapsuleSummary:
    record = capsule.record
    return CapsuleSummary(
        id=record.id,
        name=record.name,
        labels=record.options.labels,
        image=record.options.image,
        status=record.status,
        failure_details=record.ending.why if record.ending and record.status == "Error" else None,
        default_user=record.default_user,
        directory=record.directory,
        hostname=record.options.hostname or HOSTNAME,
        date_created=format_date(record.created),
        date_started=optional_date(record.started),
        date_ended=optional_date(record.ended),
        network=record.network,
        limits=record.limits,
        virtual_file_system_mounts=[mounted.mount for mounted in record.mounts],
        unmounted_overlays=[mounted.mount for mounted in record.unmounted],
        secret_mounts=record.secrets,
        created_users=record.users,
        installed_packages=record.packages,
        owner=record.owner,
        copying=capsule.copy_progress,
        service=record.service,
        paused=record.is_paused,
        ports=capsule.network.ports.listed() if capsule.network else [],
    )


def without_commands(capsule: Capsule) -> CapsuleProcess:
    return CapsuleProcess(**msgspec.structs.asdict(summary(capsule)), commands=[])


def with_commands(capsule: Capsule, table: EntryTable) -> CapsuleProcess:
    """Describe a capsule with the newest entries of its queue."""
    queue = capsule.queue
    has_rows = queue.entries or queue.stored_bytes or capsule.record.ended
    rows = table.newest(capsule.number, NEWEST_COMMANDS) if has_rows and capsule.record.state != "deleted" else []
    commands = [queue_entry(queue.load(*row)) for row in rows]
    return CapsuleProcess(**msgspec.structs.asdict(summary(capsule)), commands=commands)
