"""A capsule's main process: starting it, starting it again, checking its health, and ending the capsule with it."""

import contextlib
import signal
import time
from typing import NamedTuple

import trio

from capsule_client.wire.commands import Run
from capsule_client.wire.errors import InvalidParams, RpcError
from capsule_client.wire.services import Healthcheck, Service, ServiceStatus

from ..base.caller import Caller
from ..base.concurrency import Tasks
from ..base.repeats import new_id
from ..commands.entry import Entry
from ..commands.output.storage import read_range
from ..commands.process import Process
from ..commands.record import EntryRecord
from ..commands.requests import from_run
from ..link import init_messages
from .admission import Admission
from .capsule import Capsule
from .lifecycle import Transition

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 60
# A process that has run this long is started again after the shortest pause.
SETTLED_SECONDS = 10
MOST_COMMANDS = 100
SHOWN_BYTES = 500


def signal_number(name: str) -> int:
    """Return the number of a signal, such as `SIGINT`, `INT` or `2`."""
    base, _, offset = f"SIG{name.upper().removeprefix('SIG')}".partition("+")
    if name.isdecimal() and 0 < int(name) <= signal.SIGRTMAX:
        return int(name)
    if base not in signal.Signals.__members__ or not (offset or "0").isdecimal():
        raise InvalidParams(f"there is no signal {name!r}", field="service.stopSignal")
    return int(signal.Signals[base] + int(offset or 0))


def check_service(service: Service) -> None:
    signal_number(service.stop_signal)
    kind, *rest = service.healthcheck.test if service.healthcheck else ["NONE"]
    if kind != "NONE" and (kind not in ("CMD", "CMD-SHELL") or not rest):
        raise InvalidParams(
            "a health check is NONE, or CMD or CMD-SHELL and a command", field="service.healthcheck.test"
        )


def new_status(service: Service, earlier: ServiceStatus | None = None) -> ServiceStatus:
    """Return the status of a service that is about to start. It keeps the commands of an earlier life, for the log."""
    is_checked = service.healthcheck and service.healthcheck.test[0] != "NONE"
    ids = [*(earlier.command_ids if earlier else ()), new_id(None)][-MOST_COMMANDS:]
    return ServiceStatus(ids, health="starting" if is_checked else None, held=service.held and not earlier)


def _exit_status(record: EntryRecord) -> int:
    if record.exit_code is not None:
        return record.exit_code
    if record.signal:
        return 128 + signal_number(record.signal)
    return 127 if record.errno == "ENOENT" else 126


def main_entry(capsule: Capsule) -> Entry | None:
    """Return the main process, unless it has ended."""
    status = capsule.record.service
    return capsule.queue.entries.get(status.command_ids[-1]) if status else None


async def stop_service(capsule: Capsule, grace_ms: int | None) -> None:
    """Ask the main process to end with its stop signal, and kill the capsule once that or the grace has."""
    service = capsule.record.options.service
    await capsule.ready()
    capsule.is_stopping = True
    await capsule.unpause()
    if service and not capsule.record.ending and isinstance(entry := main_entry(capsule), Process) and entry.spawned:
        fields: init_messages.SendSignal = {"id": entry.record.id, "number": signal_number(service.stop_signal)}
        with trio.move_on_after((service.stop_grace_ms if grace_ms is None else grace_ms) / 1000):
            with contextlib.suppress(RpcError):
                await capsule.live_sandbox().channel.call(init_messages.SIGNAL, fields)
            await entry.wait()
        if entry.done:
            capsule.end("Finished", "its service was stopped")
    if not capsule.record.ending:
        capsule.end("Killed" if service else "Finished", "its service was stopped")
    await capsule.settled()


class Supervisor(NamedTuple):
    """Looks after the main processes of all capsules."""

    tasks: Tasks
    admission: Admission

    def on_transition(self, capsule: Capsule, transition: Transition) -> None:
        if (transition.before, transition.after) == ("starting", "running"):
            self.watch(capsule)

    def watch(self, capsule: Capsule) -> None:
        if (service := capsule.record.options.service) and (status := capsule.record.service):
            self.tasks.start(self._supervise, capsule, service, status)

    def _admit(self, capsule: Capsule, call: Run, *, is_passing: bool = False) -> Entry:
        """Queue a command on the owner's behalf, or return the one that an earlier daemon queued under its id."""
        owner = capsule.record.owner
        record, unstored = from_run(call, Caller(owner, owner, 0, []))
        record.is_passing = is_passing
        return self.admission.admit(capsule, record, unstored)

    async def _run_once(self, capsule: Capsule, service: Service, status: ServiceStatus) -> EntryRecord:
        await capsule.provisioned()
        program, *arguments = service.command
        call = Run(
            "", program, arguments, id=status.command_ids[-1], deadline_ms=0, schedule="immediate", kill_leftovers=True
        )
        call.input, call.interactive, call.output_limit_bytes = service.input, service.interactive, 2**53
        entry = self._admit(capsule, call)
        capsule.changed.notify()
        async with trio.open_nursery() as nursery:
            if service.healthcheck and status.health:
                nursery.start_soon(self._check_health, capsule, service.healthcheck, status)
            await entry.wait()
            nursery.cancel_scope.cancel()
        return entry.record

    async def _supervise(self, capsule: Capsule, service: Service, status: ServiceStatus) -> None:
        await capsule.changed.until(lambda: capsule.record.ending or not status.held)
        pause = FIRST_PAUSE_SECONDS
        while not capsule.record.ending and capsule.record.service is status:
            begun = trio.current_time()
            try:
                record = await self._run_once(capsule, service, status)
            except* RpcError as errors:
                capsule.end("Error", f"its main process could not be queued: {errors.exceptions[0]}")
                record = None
            if record is None or not self._goes_on(capsule, service, status, record):
                return
            pause = FIRST_PAUSE_SECONDS if trio.current_time() - begun > SETTLED_SECONDS else pause
            with trio.move_on_after(pause):
                await capsule.changed.until(lambda: capsule.record.ending)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
            if capsule.record.ending:
                status.exit_status = _exit_status(record)
            else:
                fresh = new_status(service, status)
                status.command_ids, status.health, status.restarts = (
                    fresh.command_ids,
                    fresh.health,
                    status.restarts + 1,
                )
            capsule.save(is_required=False)

    def _goes_on(self, capsule: Capsule, service: Service, status: ServiceStatus, record: EntryRecord) -> bool:
        """Say whether a main process that has ended is to start again, and if not, end the capsule."""
        exit_status = _exit_status(record)
        never_ran = record.end_reason in ("spawnFailed", "blocked")
        is_wanted = service.restart == "always" or (service.restart == "onFailure" and exit_status != 0)
        is_allowed = service.most_restarts is None or status.restarts < service.most_restarts
        is_restored = capsule.record.state == "renewing"
        if (is_restored or (is_wanted and is_allowed)) and not (
            never_ran or capsule.is_stopping or capsule.record.ending
        ):
            return True
        status.exit_status = exit_status
        if never_ran:
            capsule.end("Error", record.details or "its main process could not start")
        elif not capsule.record.ending:
            capsule.end("Finished", f"its main process ended with the status {exit_status}")
        capsule.save(is_required=False)
        return False

    async def _probe(self, capsule: Capsule, check: Healthcheck) -> str | None:
        """Run a health check, and return what it said if it failed. It leaves no entry in the history or the audit."""
        kind, *words = check.test
        program, *arguments = words if kind == "CMD" else ["/bin/sh", "-c", " ".join(words)]
        deadline_ms = max(1, round((check.timeout_seconds or 30) * 1000))
        call = Run(
            "", program, arguments, deadline_ms=deadline_ms, grace_ms=0, schedule="immediate", kill_leftovers=True
        )
        entry = self._admit(capsule, call, is_passing=True)
        await entry.wait()
        # The queue removes the output two turns of the loop from now.
        output = entry.output
        said = read_range(output.files.combined, max(0, output.size - SHOWN_BYTES), SHOWN_BYTES) if output.size else b""
        return (
            None if entry.record.exit_code == 0 else said.decode(errors="replace").strip() or entry.record.details or ""
        )

    async def _check_health(self, capsule: Capsule, check: Healthcheck, status: ServiceStatus) -> None:
        """Check on Docker's schedule. Sooner would mislead: many checks pass while a server is still being set up."""
        grace_ends = time.monotonic() + check.start_period_seconds
        failures = 0
        while True:
            is_early = status.health == "starting" and time.monotonic() < grace_ends
            await trio.sleep((check.start_interval_seconds or 5) if is_early else (check.interval_seconds or 30))
            try:
                problem = await self._probe(capsule, check)
            except RpcError as error:
                problem = str(error)
            before = status.health
            if problem is None:
                failures, status.health = 0, "healthy"
            elif not (status.health == "starting" and time.monotonic() < grace_ends):
                failures, status.health_output = failures + 1, problem
                status.health = "unhealthy" if failures >= (check.retries or 3) else status.health
            if status.health != before:
                capsule.save(is_required=False)
                capsule.changed.notify()


async def start_service(capsule: Capsule) -> None:
    capsule.refuse_if_ending()
    if (status := capsule.record.service) and status.held:
        status.held = False
        capsule.save()
        capsule.changed.notify()
    await wait_for_service(capsule, "started")


async def wait_for_service(capsule: Capsule, until: str) -> None:
    """Wait until the main process has `started`, or its health is known, or it has `ended`."""
    record = capsule.record
    if record.service is None:
        raise InvalidParams(f"capsule {record.id} was started with no `service`")
    status = record.service
    await capsule.changed.until(lambda: record.ending or main_entry(capsule) or status.restarts)
    if isinstance(entry := main_entry(capsule), Process):
        await entry.changed.until(lambda: entry.spawned or entry.done)
        await entry.launched()
        if entry.record.pid is None:
            await capsule.changed.until(lambda: record.ending or entry.record.pid or status.restarts)
    await capsule.changed.until(
        lambda: record.ending or (until != "ended" and (until, status.health) != ("healthy", "starting"))
    )
    if record.ending:
        await capsule.settled()
