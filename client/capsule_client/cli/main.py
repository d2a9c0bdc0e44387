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
from .verb import Parser, Verb, complain

# For each verb, its module and what it does.
VERBS = {
    "run": ("running", "run one command in a new capsule, which is then removed"),
    "start": ("capsules", "start a capsule and print its id"),
    "exec": ("running", "run a command in a capsule"),
    "shell": ("running", "open a shell in a capsule"),
    "ls": ("capsules", "list capsules"),
    "inspect": ("capsules", "print a capsule as JSON"),
    "stop": ("capsules", "end capsules, keeping their records and files"),
    "rm": ("capsules", "end capsules and remove all that they left"),
    "history": ("records", "list a capsule's commands"),
    "logs": ("records", "print a command's output"),
    "cancel": ("records", "stop commands and all that they started"),
    "audit": ("records", "list who ran what in a capsule"),
    "cp": ("files", "copy files into or out of a capsule"),
    "diff": ("files", "list what a capsule has changed"),
    "apply": ("files", "write an overlay mount's changes to its host folder"),
    "install": ("changing", "install packages in a capsule"),
    "user": ("changing", "add or remove a capsule's users"),
    "mount": ("changing", "mount a host folder or a volume in a capsule"),
    "unmount": ("changing", "unmount it"),
    "network": ("changing", "set what a capsule may reach"),
    "port": ("changing", "reach a capsule's port from the host"),
    "secret": ("storage", "store secrets and mount them"),
    "volume": ("storage", "list or delete volumes"),
    "image": ("images", "import, list or delete images"),
    "snapshot": ("images", "make an image of a capsule's files"),
    "fork": ("images", "start copies of a capsule and print their ids"),
    "stats": ("usage", "show what capsules are using"),
    "top": ("usage", "watch what capsules are using"),
    "metrics": ("usage", "print the daemon's figures for Prometheus"),
    "mcp": ("serving", "serve a capsule to a model, over MCP on standard input and output"),
    "dial-stdio": ("serving", "connect standard input and output to the daemon, for ssh://"),
    "completion": ("completion", "print a script that completes verbs, options and capsules' names"),
    "doctor": ("doctor", "check what works on this host"),
}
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


def load_verb(name: str) -> tuple[Verb, Parser]:
    module, summary = VERBS[name]
    verb: Verb = getattr(importlib.import_module(f"{__package__}.{module}"), name.upper().replace("-", "_"))
    examples = "".join(f"\n  capsule {line}" for line in verb.examples)
    parser = Parser(
        prog=f"capsule {name}", description=f"{summary[0].upper()}{summary[1:]}.", epilog=f"examples:{examples}"
    )
    verb.declare(parser)
    return verb, parser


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
        complain(f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error))
        status = OWN_FAILURE
    # Tearing the interpreter down takes longer than a command does.
    os._exit(status)
