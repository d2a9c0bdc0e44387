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
    """An argument parser with the arguments that many verbs share."""

    def __init__(self, **settings: Any) -> None:
        settings.update(formatter_class=_Formatter, allow_abbrev=False)
        super().__init__(**settings)
        self._takes_capsule = False
        self._actions_of_verb: Any = None
        self.verbs: dict[str, Parser] = {}

    def error(self, message: str) -> NoReturn:
        """Report a mistake in the command line, and exit."""
        complain(f"{message}; see `{self.prog} --help`")
        sys.exit(OWN_FAILURE)

    def add_action(self, name: str, summary: str, act: Callable[[Client, Arguments], object]) -> Parser:
        """Add an action, as `ls` is in `capsule image ls`, and return its parser. The verb must act `by_action`."""
        if self._actions_of_verb is None:
            self._actions_of_verb = self.add_subparsers(metavar="ACTION", required=True)
        parser: Parser = self._actions_of_verb.add_parser(name, help=summary, description=summary)
        parser.set_defaults(act=act)
        self.verbs[name] = parser
        return parser

    def options(self) -> list[str]:
        """List the names of the options, for completion."""
        return [name for action in self._actions for name in action.option_strings]

    def add_removal(self, things: str, delete: Callable[..., object]) -> None:
        """Add the action `rm`, which calls the `Client` method `delete` for each name."""

        def remove(client: Client, arguments: Arguments) -> int:
            return for_each(arguments.name, lambda name: delete(client, name, owner=arguments.owner))

        parser = self.add_action("rm", f"delete {things}", remove)
        parser.add_argument("--owner", metavar="UID", type=int, help="for root: whose they are")
        parser.add_argument("name", metavar="NAME", nargs="+")

    def add_labels(self) -> None:
        """Add `--label`, which chooses capsules."""
        how = "only with this label; a key alone matches any value"
        self.add_argument(
            "-l", "--label", metavar="KEY[=VALUE]", type=values.label_filter, action="append", default=[], help=how
        )

    def add_environment(self) -> None:
        """Add `--env`, `--env-file`, `--workdir` and `--user`."""
        self.add_variables()
        self.add_argument("-w", "--workdir", metavar="DIR", help="the directory to start in")
        self.add_argument("-u", "--user", help="a name or uid to run as")

    def add_variables(self) -> None:
        """Add `--env` and `--env-file`."""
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
        add(
            "--env-file",
            metavar="FILE",
            type=values.env_file,
            action="extend",
            default=[],
            help="set the variables of a file of NAME=VALUE lines",
        )

    def add_json(self) -> None:
        """Add `--json`."""
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_capsule(self, nargs: Any = None, *, or_project: bool = False) -> None:
        """Add the argument that names a capsule, or as many as `nargs` says."""
        default = "; by default, this project's" if or_project else ""
        self.add_argument("capsule", nargs=nargs, metavar="CAPSULE", help=f"a name, an id or the start of one{default}")

    def add_command(self, *, after_capsule: bool) -> None:
        """Add the program and its arguments. Everything from the program on is its own, options included."""
        self._takes_capsule = after_capsule
        capsule = "CAPSULE " if after_capsule else ""
        self.usage = f"{self.prog} [options] {capsule}[--] PROGRAM [ARGUMENT ...]"
        self.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def problem_with(self, word: str) -> str | None:
        """Say what is wrong with one option that did not come from the command line, if anything is."""
        self.exit_on_error = False
        try:
            self.parse_args([word])
        except argparse.ArgumentError as error:
            return error.message
        finally:
            self.exit_on_error = True
        return None

    def parse_all(self, argv: Sequence[str]) -> Arguments:
        """Parse a verb's arguments. With a command, options may come both before and after the capsule."""
        arguments = self.parse_args(argv)
        if self._takes_capsule:
            if arguments.words[:1] in ([], ["--"]):
                self.error("name the capsule first")
            arguments.capsule = arguments.words[0]
            self.parse_args(arguments.words[1:], arguments)
        if getattr(arguments, "words", [])[:1] == ["--"]:
            del arguments.words[0]
        if getattr(arguments, "env_file", None):
            arguments.env = arguments.env_file + arguments.env
        arguments.parser = self
        arguments.argv = argv
        return arguments


def by_action(client: Client, arguments: Arguments) -> int | None:
    """Run the action that was chosen among those of `Parser.add_action`."""
    status = arguments.act(client, arguments)
    return status if isinstance(status, int) else None


class Verb(NamedTuple):
    """A verb of the CLI. `declare` adds its arguments, and `act` carries it out and may return an exit status."""

    declare: Callable[[Parser], None]
    act: Callable[[Client, Arguments], int | None]
    examples: Sequence[str]
