"""The capsules that the daemon has: finding them for a caller, and passing on their lifecycles' events."""

import re
import weakref
from collections.abc import Callable, Iterator

import structlog

from capsule_client.wire.errors import Conflict, NotFound

from ..base.caller import Caller
from ..base.concurrency import Notifier
from ..commands.entry import Entry
from ..store.tables import Row
from .capsule import Capsule, CapsuleParts
from .lifecycle import OVER, Transition
from .record import CapsuleRecord, decode_capsule

log = structlog.get_logger()
ID_LENGTH = 36
ID_PREFIX = re.compile(r"[0-9a-f][0-9a-f-]{3,}")
Subscriber = Callable[[Capsule, Transition], None]


def _keys(record: CapsuleRecord) -> list[tuple[int, str]]:
    return [(record.owner, key) for key in (record.id, record.name) if key]


class Registry:
    def __init__(self, parts: CapsuleParts) -> None:
        self._parts = parts
        self._subscribers: list[Subscriber] = [self._count_live, self._log]
        # Those that have not ended, by number.
        self.live: dict[int, Capsule] = {}
        # Notified of each new live capsule.
        self.changed = Notifier()
        self.newest_owner = 0
        self._by_key: dict[tuple[int, str], Capsule] = {}
        # An ended capsule is one object for as long as anyone uses it.
        self._known: weakref.WeakValueDictionary[int, Capsule] = weakref.WeakValueDictionary()

    def subscribe(self, subscriber: Subscriber) -> None:
        """Have a function told of each change of any capsule's state, once that is stored. It must not wait."""
        self._subscribers.append(subscriber)

    def _announce(self, capsule: Capsule, transition: Transition) -> None:
        for subscriber in self._subscribers:
            subscriber(capsule, transition)

    def create(self, record: CapsuleRecord) -> Capsule:
        """Add a new capsule, which is not yet stored."""
        return self._add(record, self._parts.table.new_number())

    def load(self, row: Row) -> Capsule:
        return self._known.get(row.number) or self._add(decode_capsule(row.record), row.number)

    def _add(self, record: CapsuleRecord, number: int) -> Capsule:
        capsule = self._known[number] = Capsule(self._parts, record, number, self._announce)
        if record.state not in OVER:
            self._add_live(capsule)
        return capsule

    def _add_live(self, capsule: Capsule) -> None:
        record = capsule.record
        self.live[capsule.number] = capsule
        self.newest_owner = record.owner
        self._by_key.update(dict.fromkeys(_keys(record), capsule))
        self._parts.queues.quotas.add(record.owner, "capsules")
        self._parts.queues.tasks.in_a_moment(self.changed.notify)

    def _count_live(self, capsule: Capsule, transition: Transition) -> None:
        if transition.trigger == "resume":
            self._add_live(capsule)
        elif transition.enters(OVER):
            del self.live[capsule.number]
            for key in _keys(capsule.record):
                self._by_key.pop(key, None)
            self._parts.queues.quotas.add(capsule.record.owner, "capsules", -1)
            self._parts.queues.totals.capsules[capsule.record.status] += 1

    def _log(self, capsule: Capsule, transition: Transition) -> None:
        record, later = capsule.record, self._parts.queues.tasks.in_a_moment
        if (transition.before, transition.after) == ("starting", "running"):
            image = record.options.image
            later(
                lambda: log.info(
                    "capsule started", capsule=record.id, name=record.name, owner=record.owner, image=image
                )
            )
        elif transition.enters(OVER) and (ending := record.ending):
            later(lambda: log.info("capsule ended", capsule=record.id, status=ending.status, why=ending.why))

    def with_id(self, owner: int, id: str) -> Capsule | None:
        rows = self._parts.table.with_id(owner, id)
        return self.load(rows[0]) if rows else None

    def check_name(self, owner: int, name: str | None) -> None:
        if name and (owner, name) in self._by_key:
            raise Conflict(f"a live capsule is already named {name!r}; end it or choose another name")

    def rename(self, capsule: Capsule, name: str) -> None:
        record = capsule.record
        if name == record.name:
            return
        self.check_name(record.owner, name)
        if capsule.number in self.live:
            self._by_key.pop((record.owner, record.name or ""), None)
            self._by_key[record.owner, name] = capsule
        record.name = name
        capsule.save()

    def find(self, caller: Caller, key: str) -> Capsule:
        """Find a capsule by its id, by its name (the live one, else the newest), or by the start of its id."""
        if capsule := self._by_key.get((caller.uid, key)):
            return capsule
        table = self._parts.table
        rows = table.with_id(caller.scope, key.lower()) or table.with_name(caller.uid, key)
        if not rows and ID_PREFIX.fullmatch(key):
            rows = table.with_prefix(caller.scope, key)
            if len(rows) > 1:
                raise Conflict(f"the ids of several capsules start with {key!r}; give more of it")
        if not rows:
            raise NotFound(f"no capsule {key!r}; `capsule ls --all` lists yours")
        return self.load(rows[0])

    def find_entry(self, caller: Caller, id: str, within: Capsule | None = None) -> tuple[Capsule, Entry]:
        """Find an entry by its id or the start of that, and its capsule."""
        partial = len(id) < ID_LENGTH and bool(ID_PREFIX.fullmatch(id))
        found = []
        for row in self._parts.queues.table.find(caller.scope, id.lower(), prefix=partial):
            if within in (None, capsule := self._capsule(row.capsule)) and capsule and row.record:
                found.append((capsule, capsule.queue.load(row.number, row.record)))
        if not found:
            raise NotFound(f"no command {id!r}; `capsule history` lists a capsule's")
        if partial and len(found) > 1:
            raise Conflict(f"the ids of several commands start with {id!r}; give more of it")
        # Two callers may have chosen one id. Root means its own first.
        return min(found, key=lambda pair: pair[0].record.owner)

    def _capsule(self, number: int) -> Capsule | None:
        if capsule := self._known.get(number):
            return capsule
        row = self._parts.table.get(number)
        return row and self.load(row)

    def after(self, owner: int | None, number: int) -> Iterator[Capsule]:
        """Yield an owner's capsules, or with None everyone's, that come after a number in the store."""
        while rows := self._parts.table.after(owner, number):
            yield from map(self.load, rows)
            number = rows[-1].number
