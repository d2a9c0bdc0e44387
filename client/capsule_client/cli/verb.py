"""What the verbs share."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import msgspec

from .._exit_status import OWN_FAILURE
from ..blocking import Client
from ..wire.errors import CapsuleError

Arguments = argparse.Namespace
# The daemon's advice, in our words.
OWN_WORDS = {
    "set defaultUser": "give --user",
    "set asHostRoot": "give --as-host-root",
    "with addUser": "with `capsule user add`",
    "- at `$.limits.memoryBytes`": "bytes for --memory",
    "- at `$.limits.diskBytes`": "bytes for --disk",
    "- at `$.limits.processes`": "for --pids-limit",
    "- at `$.limits.cpus`": "for --cpus",
}


def harmless(text: str, keep: str = "") -> str:
    """Text from a capsule must not steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def complain(message: str) -> None:
    for theirs, ours in OWN_WORDS.items():
        message = message.replace(theirs, ours)
    print(f"capsule: {harmless(message, keep=chr(10))}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def for_each(names: Iterable[str], act: Callable[[str], object]) -> int:
    """One failure does not spare the rest."""
    status = 0
    for name in names:
        try:
            act(name)
        except CapsuleError as error:
            complain(str(error))
            status = OWN_FAILURE
    return status


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # Left to find the width itself, argparse imports shutil and every compression module with it.
        super().__init__(prog, max_help_position=34, width=int(os.environ.get("COLUMNS") or 100))


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        settings.update(formatter_class=_Formatter, allow_abbrev=False)
        super().__init__(**settings)
        self._takes_capsule = False
        self._actions_of_verb: Any = None
        self.verbs: dict[str, Parser] = {}

    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see `{self.prog} --help`")
        sys.exit(OWN_FAILURE)

    def add_action(self, name: str, summary: str, act: Callable[[Client, Arguments], object]) -> Parser:
        """For a verb that has verbs of its own, and acts through `by_action`."""
        self._actions_of_verb = self._actions_of_verb or self.add_subparsers(metavar="ACTION", required=True)
        parser: Parser = self._actions_of_verb.add_parser(name, help=summary, description=summary)
        parser.set_defaults(act=act)
        self.verbs[name] = parser
        return parser

    def options(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]

    def add_removal(self, things: str, delete: Callable[..., object]) -> None:
        """The action `rm`, through this method of `Client`."""

        def remove(client: Client, arguments: Arguments) -> int:
            return for_each(arguments.name, lambda name: delete(client, name, owner=arguments.owner))

        parser = self.add_action("rm", f"delete {things}", remove)
        parser.add_argument("--owner", metavar="UID", type=int, help="for root: whose they are")
        parser.add_argument("name", metavar="NAME", nargs="+")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_capsule(self, nargs: Any = None) -> None:
        self.add_argument("capsule", nargs=nargs, metavar="CAPSULE", help="a name, an id or the start of one")

    def add_command(self, *, after_capsule: bool) -> None:
        """Everything from the program on is the command's own, options included."""
        self._takes_capsule = after_capsule
        self.usage = f"{self.prog} [options] {'CAPSULE ' * after_capsule}[--] PROGRAM [ARGUMENT ...]"
        self.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def parse_all(self, argv: Sequence[str]) -> Arguments:
        arguments = self.parse_args(argv)
        if self._takes_capsule:
            if arguments.words[:1] in ([], ["--"]):
                self.error("name the capsule first")
            arguments.capsule = arguments.words[0]
            self.parse_args(arguments.words[1:], arguments)
        if getattr(arguments, "words", [])[:1] == ["--"]:
            del arguments.words[0]
        arguments.parser = self
        return arguments


def by_action(client: Client, arguments: Arguments) -> int | None:
    status = arguments.act(client, arguments)
    return status if isinstance(status, int) else None


class Verb(NamedTuple):
    declare: Callable[[Parser], None]
    act: Callable[[Client, Arguments], int | None]
    examples: Sequence[str]
