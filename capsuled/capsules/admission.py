"""Making the entries that requests ask for, and putting each into its capsule's queue once."""

from typing import NamedTuple

from capsule_client.wire.errors import Conflict

from ..base.quotas import Quotas
from ..base.repeats import require_repeat
from ..commands.entry import Entry
from ..commands.process import Process
from ..commands.record import EntryRecord, Unstored
from ..store.tables import EntryTable
from .capsule import Capsule
from .operations.base import OperationParts
from .operations.table import BY_TYPE


class Admission(NamedTuple):
    table: EntryTable
    quotas: Quotas
    operation_parts: OperationParts

    def entry_for(self, capsule: Capsule, record: EntryRecord, unstored: Unstored | None = None) -> Entry:
        """Build the `Process` or `Operation` for a record, whether that is new or was stored by an earlier daemon."""
        output = capsule.queue.new_output(record)
        if record.operation == "Command":
            return Process(record, output, unstored, deny_root=not capsule.record.policy.allow_elevated)
        return BY_TYPE[record.operation](record, output, capsule, self.operation_parts)

    def build(self, capsule: Capsule, record: EntryRecord, unstored: Unstored | None = None) -> Entry:
        """Make a new entry, or refuse it for its parameters or for its owner's quotas."""
        entry = self.entry_for(capsule, record, unstored)
        entry.check()
        if record.operation != "Terminate":
            self.quotas.check(capsule.record.owner, "queued_commands")
            self.quotas.check(capsule.record.owner, "queued_bytes", entry.weight)
        return entry

    def admit(self, capsule: Capsule, record: EntryRecord, unstored: Unstored | None = None) -> Entry:
        """Queue a new entry and return it, or return the original if the request is a repeat."""
        if original := self._find_original(capsule, record):
            return original
        joins_an_end = record.operation == "Terminate" and capsule.record.state == "ending"
        if not joins_an_end:
            capsule.refuse_if_ending()
        entry = self.build(capsule, record, unstored)
        capsule.queue.admit(entry)
        if joins_an_end:
            capsule.queue.run_now(entry)
        return entry

    def _find_original(self, capsule: Capsule, record: EntryRecord) -> Entry | None:
        rows = self.table.find(capsule.record.owner, record.id)
        if not rows:
            return None
        if rows[0].record is None:
            raise Conflict(f"id {record.id} has run, and its record has passed the retention of output")
        if rows[0].capsule != capsule.number:
            raise Conflict(
                f"id {record.id} was used in another capsule, perhaps of this name; commands.wait has its result"
            )
        original = capsule.queue.load(rows[0].number, rows[0].record)
        require_repeat(record.id, original.record.fingerprint, record.fingerprint)
        return original
