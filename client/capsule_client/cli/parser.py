"""Declares and parses a verb's arguments."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from .._exit_status import OWN_FAILURE
from ..blocking import Client
from . import values
from .output import complain, for_each

Arguments = argparse.Namespace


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

    def add_environment(self) -> None:
        add = self.add_argument
        add(
            "-e",
            "--env",
            metavar="NAME[=VALUE]",
            type=values.variable,
            action="append",
            default=[],
            help="set a variable",
        )
        add("-w", "--workdir", metavar="DIR", help="the directory to start in")
        add("-u", "--user", help="a name or uid to run as")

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
