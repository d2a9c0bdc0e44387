"""Runs the verb that the command line names, and turns the outcome into an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from .._exit_status import OWN_FAILURE
from ..blocking import Client
from ..wire.errors import CapsuleError
from ..wire.framing import keep_large_buffers
from .imports import postpone_imports
from .output import complain, explain
from .parser import Parser
from .verbs import VERBS, load_verb

__all__ = ["VERBS", "load_verb", "main"]

# People wait for these. Others use libraries and tables that count on what an import does.
LAZY_VERBS = ("exec", "run", "shell", "here", "start", "ls", "rm", "cp", "diff", "apply", "build", "compose")
EXAMPLES = """
examples:
  capsule here -- pytest
  capsule run -- python3 -c 'print(6 * 7)'
  capsule start --name box && capsule shell box

`capsule VERB --help` describes a verb."""


class Interrupted(KeyboardInterrupt):
    """Raised for a signal, so that the command is cancelled and the terminal restored on the way out."""


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise Interrupted(number)


def _top_parser() -> Parser:
    """Build the parser of the options that come before the verb."""
    listing = "\n".join(f"  {name:<11} {summary}" for name, (_, summary) in VERBS.items())
    parser = Parser(
        prog="capsule",
        usage="capsule [-H ADDRESS] VERB ...",
        description="Run commands in sandboxes.",
        epilog=f"verbs:\n{listing}\n{EXAMPLES}",
    )
    parser.add_argument("-H", "--host", "--socket", metavar="ADDRESS", help="a socket, or ssh://HOST (CAPSULED_SOCKET)")
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _version() -> str:
    import importlib.metadata  # Rarely needed, and slow to import.

    return importlib.metadata.version("capsuled")


def _unknown_verb(name: str) -> str:
    """Return the message for a word that is no verb, with the closest one that is."""
    import difflib  # Rarely needed, and slow to import.

    if close := difflib.get_close_matches(name, VERBS):
        return f"no verb {name!r} (did you mean {close[0]}?)"
    return f"no verb {name!r}"


def _run_verb(host: str | None, name: str, argv: Sequence[str]) -> int:
    if name not in LAZY_VERBS:
        postpone_imports(False)
    verb, parser = load_verb(name)
    with Client(host) as client:
        return verb.act(client, parser.parse_all(argv)) or 0


def _dispatch(argv: Sequence[str]) -> int:
    """Carry out a command line, and return the exit status."""
    if argv and argv[0] in VERBS:
        return _run_verb(None, argv[0], argv[1:])
    top = _top_parser()
    options = top.parse_args(argv)
    if options.version:
        print(_version())
        return 0
    name, *rest = options.words or ["help"]
    if name == "help":
        print(top.format_help())
        return 0
    if name not in VERBS:
        top.error(_unknown_verb(name))
    return _run_verb(options.host, name, rest)


def _fill_closed_streams() -> None:
    """Open `/dev/null` for each closed standard stream, or our socket would get its number and the output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - for the life of the process


def main() -> NoReturn:
    """Run the command line, and exit."""
    _fill_closed_streams()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _interrupt)
    keep_large_buffers()
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except Interrupted as interruption:
        status = 128 + interruption.args[0]
        if interruption.args[0] == signal.SIGINT:
            # A shell stops its script only if the signal itself ended us.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except (CapsuleError, OSError) as error:
        complain(explain(error))
        status = OWN_FAILURE
    # Tearing the interpreter down takes longer than a command does.
    os._exit(status)
