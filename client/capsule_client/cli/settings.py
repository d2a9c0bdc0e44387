"""The options that describe a new capsule, which `run` and `start` share."""

from ..options import StartOptions
from ..wire.settings import Policy
from . import values
from .verb import Arguments, Parser


def declare_environment(parser: Parser) -> None:
    add = parser.add_argument
    add("-e", "--env", metavar="NAME[=VALUE]", type=values.variable, action="append", default=[], help="set a variable")
    add("-w", "--workdir", metavar="DIR", help="the directory to start in")
    add("-u", "--user", help="a name or uid to run as")


def declare_capsule(parser: Parser) -> None:
    add = parser.add_argument_group("the capsule").add_argument
    add("--name", help="a name to use instead of its id")
    add("-l", "--label", metavar="KEY=VALUE", type=values.label, action="append", default=[], help="for `ls --label`")
    add("--deny", metavar="PATTERN", action="append", default=[], help="refuse command lines that match")
    add("--no-root", action="store_true", help="refuse commands that ask for root")


def start_options(arguments: Arguments) -> StartOptions:
    return {
        "name": arguments.name,
        "labels": dict(arguments.label),
        "default_user": arguments.user,
        "directory": arguments.workdir,
        "variables": dict(arguments.env),
        "policy": Policy(arguments.deny, not arguments.no_root),
    }
