"""From each kind of request to the record of a new entry."""

import time
from typing import Any

import msgspec

from capsule_client.wire.commands import Run
from capsule_client.wire.errors import InvalidParams
from capsule_client.wire.operations import DEFAULT_DURATION, Exec, Queued
from capsule_client.wire.times import FOREVER, TICKS_PER_MS, parse_timespan

from ..base.caller import Caller
from ..base.repeats import fingerprint_of, new_id
from .record import EntryRecord, Options, Unstored

DEEPEST_OBJECT = 64
_NOT_ARGUMENTS = ("capsuleId", "id", "maximumDuration")


def _check_depth(name: str, value: object) -> None:
    level = [value]
    for _ in range(DEEPEST_OBJECT + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise InvalidParams(f"`{name}` is nested more than {DEEPEST_OBJECT} levels deep")


def _user(call: Run) -> str | None:
    user = None if call.user is None else str(call.user)
    if call.elevated and user not in (None, "root", "0"):
        raise InvalidParams("`elevated` means root; give either it or `user`")
    return "root" if call.elevated else user


def from_run(call: Run, caller: Caller) -> tuple[EntryRecord, Unstored]:
    """Check a `commands.run`, and split it into what is stored and what is not."""
    command = call.executable if call.command is None else call.command
    if command is None or (call.executable and call.command is not None):
        raise InvalidParams("give exactly one of `executable` (a program) and `command` (shell text)")
    for name, value in (("policyContext", call.policy_context), ("snapshotBinding", call.snapshot_binding)):
        if value:
            _check_depth(name, value)
    id = new_id(call.id)
    schedule = call.schedule or ("async" if call.wait_ms == 0 else "sequential")
    options = Options(
        is_text=call.command is not None,
        directory=call.directory,
        grace_ms=call.grace_ms,
        terminal=(call.rows, call.columns) if call.interactive else None,
        stdin=call.stdin is not None,
        input=call.input or call.interactive,
        shell=call.shell,
        kill_leftovers=call.kill_leftovers,
        output_limit=call.output_limit_bytes,
    )
    # How the caller waits, and how it names the capsule, may differ in a repeated request.
    fingerprint = fingerprint_of(call, capsule_id="", id=id, wait_ms=None, observe=False)
    record = EntryRecord(
        id,
        fingerprint,
        caller,
        time.time_ns(),
        min(FOREVER, call.deadline_ms * TICKS_PER_MS) or FOREVER,
        command,
        call.arguments,
        schedule=schedule,
        user=_user(call),
        retain=call.retain,
        variable_names=sorted(call.variables),
        options=options,
        policy_context=call.policy_context,
        snapshot_binding=call.snapshot_binding,
    )
    return record, Unstored(call.variables, call.stdin or "")


def _argument(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name}={','.join(value)}"
    return f"{name}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"


def from_queued(call: Queued, caller: Caller) -> EntryRecord:
    """Make the record for `capsuleRuns.exec` or for an operation."""
    id = new_id(call.id)
    fingerprint = fingerprint_of(call, capsule_id="", id=id)
    deadline = parse_timespan(call.maximum_duration or DEFAULT_DURATION)
    record = EntryRecord(id, fingerprint, caller, time.time_ns(), deadline, "")
    if isinstance(call, Exec):
        record.command = call.command
        record.arguments = call.arguments or []
        record.user = call.run_as_user
        record.schedule = "async" if call.is_async else "sequential"
        return record
    record.operation = call.operation
    record.params = msgspec.to_builtins(call)
    record.command = record.params.get(call.subject, "")
    others = {name: value for name, value in record.params.items() if name not in (*_NOT_ARGUMENTS, call.subject)}
    record.arguments = [_argument(name, value) for name, value in others.items()]
    return record
