"""`capsule install`: install packages in a capsule."""

import sys

from ...blocking import Client
from ...exceptions import OperationFailed
from .. import values
from ..parser import Arguments, Parser, Verb
from .logs import copy_output


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("package", metavar="PACKAGE", nargs="+", help="a name for the image's apt, apk or dnf")
    parser.add_argument("--remove", action="store_true", help="remove them instead")
    parser.add_argument("--timeout", metavar="DURATION", type=values.duration, help="for each package (5m)")
    parser.add_argument("-q", "--quiet", action="store_true", help="hide the package manager's output")


def _install(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    for name in arguments.package:
        operation = capsule.remove_package if arguments.remove else capsule.install_package
        command = client.command(operation(name, wait=False, maximum_duration=arguments.timeout).id)
        try:
            if not arguments.quiet:
                copy_output(command, sys.maxsize)
            entry = capsule.get_command(command.id)
        except KeyboardInterrupt:
            command.cancel()
            raise
        if entry.status != "Finished":
            raise OperationFailed(entry)


VERB = Verb(_declare, _install, ["install box jq ripgrep", "install --remove box jq"])
