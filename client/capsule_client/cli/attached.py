"""What `run`, `exec` and `shell` share: running a command on this process's standard streams."""

import contextlib
import os
import time
from typing import IO, Any, cast

from .._exit_status import exit_status_of
from .._transport.io import drive
from ..blocking import Capsule
from ..exceptions import DeadlineExceeded
from ..options import CommandLine, CommandOptions, RunOptions
from ..terminal import Terminal
from ..wire.commands import DEFAULT_OUTPUT_LIMIT, DEFAULT_RETAIN
from ..wire.errors import CapsuleError
from ..wire.refusals import explain_problems
from ..wire.results import RunResult
from . import values
from .output import complain, print_json
from .parser import Arguments, Parser

NETWORK_OPTIONS = ("allow", "network", "join", "secret")


def declare(parser: Parser) -> None:
    """Add the options about a command."""
    add = parser.add_argument
    add("-c", "--command", metavar="TEXT", help="shell text to run, instead of a program")
    add("-i", "--interactive", action="store_true", help="pass standard input on even when it is a terminal")
    add("-n", "--no-input", action="store_true", help="do not pass standard input on")
    add("-t", "--tty", action="store_true", help="run on a terminal")
    add("--timeout", metavar="DURATION", type=values.duration, default=0, help="stop it after this long")
    add("--output-limit", metavar="SIZE", type=values.size, default=DEFAULT_OUTPUT_LIMIT, help="stop it past this (1G)")
    add("--json", action="store_true", help="print the result as JSON, instead of the output")
    parser.add_environment()


def command_line(arguments: Arguments) -> CommandLine:
    """Return the program with its arguments, or the shell text."""
    if bool(arguments.words) == (arguments.command is not None):
        arguments.parser.error("give either a program, after --, or shell text with -c")
    line: CommandLine = arguments.words or arguments.command
    return line


def command_options(arguments: Arguments) -> CommandOptions:
    """Turn the options about a command into keyword arguments for `run` or `spawn`."""
    return {
        "deadline_ms": max(1, round(arguments.timeout * 1000)) if arguments.timeout else 0,
        "output_limit_bytes": arguments.output_limit,
        "interactive": arguments.tty,
        "variables": {"TERM": os.environ["TERM"]} if arguments.tty and "TERM" in os.environ else {},
    }


def _raw(fd: int, mode: str) -> IO[Any]:
    return open(fd, mode, buffering=0, closefd=False)


def standard_input(arguments: Arguments) -> IO[Any] | None:
    """Return our standard input if the command should get it, and otherwise None."""
    with contextlib.suppress(OSError):
        # A terminal is passed on only when asked for, and /dev/null needs no passing on.
        piped = not (os.isatty(0) or os.path.samestat(os.fstat(0), os.stat(os.devnull)))
        if not arguments.no_input and (piped or arguments.interactive or arguments.tty):
            return _raw(0, "rb")
    return None


def run(capsule: Capsule, line: CommandLine, arguments: Arguments, base: CommandOptions) -> int:
    """Run a command on our standard streams, and return the status to exit with.

    Refused connections are named if the command fails, or if these very arguments have given the capsule a network.
    """
    begun = time.monotonic()
    streams = () if arguments.json else (_raw(1, "wb"), _raw(2, "wb"))
    options = cast(RunOptions, base)
    options["terminal"] = Terminal(standard_input(arguments), *streams)
    options["retain"] = DEFAULT_RETAIN if arguments.json else 0
    try:
        result = capsule.run(line, **options)
    except DeadlineExceeded as overdue:
        result = overdue.result
    if arguments.json:
        print_json(result)
    if result.exit_code != 0 or any(getattr(arguments, name, None) for name in NETWORK_OPTIONS):
        with contextlib.suppress(CapsuleError):
            for problem in explain_problems(capsule.connection_problems(time.monotonic() - begun)):
                complain(problem)
    return report_end(capsule, result)


def report_end(capsule: Capsule, result: RunResult) -> int:
    """Tell the user why a command was stopped, if it was, and return the status to exit with."""
    ending = drive(exit_status_of(capsule.inner.command(result.command_id), result))
    if result.status in ("killed", "timed_out"):
        complain(f"the command was stopped: {ending.why}")
    return ending.status
