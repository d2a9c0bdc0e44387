"""Stopping a command from elsewhere."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .exceptions import Aborted


class AbortSignal:
    """Fire it from any thread or task: each `run` that was given it cancels its command and raises the reason."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._listeners: list[Callable[[BaseException], None]] = []
        self.reason: BaseException | None = None

    @property
    def aborted(self) -> bool:
        return self.reason is not None

    def abort(self, reason: BaseException | str = "aborted") -> None:
        with self._lock:
            if self.reason is None:
                self.reason = Aborted(reason) if isinstance(reason, str) else reason
                for listener in self._listeners:
                    listener(self.reason)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[BaseException], None]) -> Iterator[None]:
        with self._lock:
            if self.reason is not None:
                raise self.reason
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)
