"""Reads and sets the terminal that the client's own process runs on."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


def terminal_fd(stream: object) -> int | None:
    """Return a stream's descriptor if it is a terminal, and otherwise None."""
    try:
        fd: int = stream.fileno()  # type: ignore[attr-defined]
    except AttributeError, OSError, ValueError:
        return None
    return fd if os.isatty(fd) else None


def window_size(fd: int) -> tuple[int, int]:
    """Return a terminal's rows and columns."""
    columns, rows = os.get_terminal_size(fd)
    return rows or 24, columns or 80


@contextlib.contextmanager
def raw_mode(fd: int) -> Iterator[None]:
    """Put a terminal in raw mode during the block, so that every key goes to the command, Ctrl-C included."""
    import termios
    import tty

    saved = termios.tcgetattr(fd)
    try:
        tty.setraw(fd, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSADRAIN, saved)


@contextlib.contextmanager
def resize_events() -> Iterator[int]:
    """Yield an eventfd that becomes readable when the window is resized. Only the main thread is told of that."""
    fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGWINCH, lambda *_: os.eventfd_write(fd, 1))
            stack.callback(signal.signal, signal.SIGWINCH, previous or signal.SIG_DFL)
        yield fd
