"""`capsule unmount`: unmount a host folder or a volume."""

from ...blocking import Client
from .. import mount_specs
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("name", metavar="MOUNT", help="the mount's name or target")


def _unmount(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    found = capsule.get()
    capsule.unmount(mount_specs.mount_name(arguments.name, found.virtual_file_system_mounts, found.directory))


VERB = Verb(_declare, _unmount, ["unmount box /src"])
