"""Draws a progress bar, for the CLI and for the Ray adapter."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Bar(NamedTuple):
    """The controls of a progress bar. By default they do nothing."""

    advance: Callable[[int], object] = lambda _: None
    # Takes a function that works out the total, which only a bar that is shown needs.
    expect: Callable[[Callable[[], int | None]], object] = lambda _: None
    # Takes how much is done, and the total.
    show: Callable[[int, int | None], object] = lambda *_: None


@contextlib.contextmanager
def progress_bar(label: str, *, hidden: bool = False, in_bytes: bool = True) -> Iterator[Bar]:
    """Show a progress bar during the block, if standard error is a terminal."""
    if hidden or not sys.stderr.isatty():
        yield Bar()
        return
    from rich import console, progress

    sizes = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    columns: tuple[Any, ...] = label, progress.BarColumn(), *(sizes if in_bytes else [progress.MofNCompleteColumn()])
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as shown:
        task = shown.add_task(label, total=None)
        yield Bar(
            lambda count: shown.advance(task, count),
            lambda total: shown.update(task, total=total()),
            lambda done, total: shown.update(task, completed=done, total=total),
        )
