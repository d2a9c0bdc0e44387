"""Lets one thread or task stop the commands that others are running."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .exceptions import Aborted


class AbortSignal:
    """Cancels every `run` that was given it as `signal`. It can be fired from any thread or task."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._listeners: list[Callable[[BaseException], None]] = []
        self.reason: BaseException | None = None

    @property
    def aborted(self) -> bool:
        """Whether `abort` has been called."""
        return self.reason is not None

    def abort(self, reason: BaseException | str = "aborted") -> None:
        """Cancel the commands, and make each `run` raise `reason`, or `Aborted` if that is text.

        Only the first call counts.
        """
        with self._lock:
            if self.reason is None:
                self.reason = Aborted(reason) if isinstance(reason, str) else reason
                for listener in self._listeners:
                    listener(self.reason)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[BaseException], None]) -> Iterator[None]:
        """Call `listener` with the reason if the signal fires during the block. If it already has, raise that."""
        with self._lock:
            if self.reason is not None:
                raise self.reason
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)
