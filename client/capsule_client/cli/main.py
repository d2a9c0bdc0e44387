"""Choosing the verb, and turning every ending into an exit status. Only the verb's own module is imported."""

import argparse
import importlib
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
from .output import complain, explain
from .parser import Parser
from .verbs import VERBS, load_verb

__all__ = ["VERBS", "load_verb", "main"]

EXAMPLES = """
examples:
  capsule run -- python3 -c 'print(6 * 7)'
  capsule start --name box && capsule shell box

`capsule VERB --help` describes a verb."""


class Interrupted(KeyboardInterrupt):
    """A signal that should cancel the command and restore the terminal."""


def _interrupt(number: int, _frame: FrameType | None) -> NoReturn:
    raise Interrupted(number)


def _top_parser() -> Parser:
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


def _dispatch(argv: Sequence[str]) -> int:
    host = None
    if not argv or argv[0] not in VERBS:
        top = _top_parser()
        options = top.parse_args(argv)
        host = options.host
        argv = options.words
        if options.version or not argv or argv[0] == "help":
            print(
                importlib.import_module("importlib.metadata").version("capsuled")
                if options.version
                else top.format_help()
            )
            return 0
        if argv[0] not in VERBS:
            close = importlib.import_module("difflib").get_close_matches(argv[0], VERBS)
            top.error(f"no verb {argv[0]!r}" + (f" (did you mean {close[0]}?)" if close else ""))
    verb, parser = load_verb(argv[0])
    with Client(host) as client:
        return verb.act(client, parser.parse_all(argv[1:])) or 0


def _fill_closed_streams() -> None:
    """Otherwise our socket would get the number, and output would be written to it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - for the life of the process


def main() -> NoReturn:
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
