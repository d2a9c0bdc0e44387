"""Printing a build's steps and their output."""

import sys
import time

from ..wire.images import BuildEvent
from .output import harmless

LONGEST_LINE = 64 * 1024
LONGEST_TITLE = 200


class BuildPrinter:
    """Prints each line under the number of its step, since stages run side by side."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._begun: dict[int, float] = {}
        self._partial: dict[int, bytes] = {}

    def _print(self, step: int, lines: list[str]) -> None:
        sys.stderr.write("".join(f"{self._prefix}#{step} {harmless(line, keep='\t')}\n" for line in lines))
        sys.stderr.flush()

    def __call__(self, event: BuildEvent) -> None:
        step = event.step
        title = " ".join(event.text.split())[:LONGEST_TITLE]
        *lines, rest = (self._partial.pop(step, b"") + event.data).split(b"\n")
        if event.kind == "output" and len(rest) < LONGEST_LINE:
            self._partial[step] = rest
        elif rest:
            lines.append(rest)
        # Of a line that a progress bar has drawn again and again, only the last state counts.
        shown = [line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace") for line in lines]
        match event.kind:
            case "started":
                self._begun[step] = time.monotonic()
                shown.append(title)
            case "cached":
                shown.append(f"{title}: cached")
            case "finished":
                shown.append(f"done in {time.monotonic() - self._begun.get(step, time.monotonic()):.1f} s")
        self._print(step, shown)
