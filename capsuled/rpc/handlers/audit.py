"""The `audit.*` methods."""

import msgspec
import trio

from capsule_client.wire.base import Page
from capsule_client.wire.commands import GetAudit, ListAudit
from capsule_client.wire.errors import NotFound
from capsule_client.wire.results import AuditEntry

from ..context import Context
from ..methods import method
from ..paging import page, position, rows_after

_decode = msgspec.json.Decoder(AuditEntry).decode


async def _let_results_be_stored() -> None:
    """Wait for one turn of the loop. A queue stores a result in the turn after it has been answered."""
    await trio.lowlevel.checkpoint()


@method()
async def get(context: Context, call: GetAudit) -> AuditEntry:
    await _let_results_be_stored()
    rows = context.parts.entry_table.audit(context.caller.scope, call.audit_id.lower())
    if not rows:
        raise NotFound(f"no audit entry {call.audit_id!r}")
    return _decode(rows[0][0])


@method(only_waits=True)
async def list_entries(context: Context, call: ListAudit) -> Page[AuditEntry]:
    await _let_results_be_stored()
    try:
        number = context.capsule(call.capsule_id).number
    except NotFound:
        deleted = context.parts.capsule_table.audited(context.caller.scope, call.capsule_id)
        if deleted is None:
            raise
        number = deleted
    rows = rows_after(lambda after: context.parts.entry_table.audits_after(number, after), position(call))
    return await page(call, ((row.number, _decode(row.record)) for row in rows))
