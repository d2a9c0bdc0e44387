"""`install`, `user`, `mount`, `unmount`, `network` and `port`."""

import sys

from ..blocking import Client
from ..exceptions import OperationFailed
from ..wire.settings import Network
from . import specs, values
from .records import copy_output
from .verb import Arguments, Parser, Verb, by_action, print_json


def _declare_install(parser: Parser) -> None:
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


def _add_user(client: Client, arguments: Arguments) -> None:
    print(
        client.capsule(arguments.capsule).add_user(arguments.name, arguments.sudo_as).output_error,
        end="",
        file=sys.stderr,
    )


def _declare_user(parser: Parser) -> None:
    add = parser.add_action("add", "add a user, or let one use sudo", _add_user)
    remove = parser.add_action("rm", "remove a user", lambda client, a: client.capsule(a.capsule).remove_user(a.name))
    for each in (add, remove):
        each.add_capsule()
        each.add_argument("name", metavar="NAME")
    add.add_argument("--sudo-as", metavar="USER", action="append", default=[], help="whom it may act as")


def _declare_mount(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument(
        "mount", metavar=specs.MOUNT.partition("[")[0], type=specs.mount, help=f"{specs.MOUNT}: {specs.MOUNT_HELP}"
    )
    parser.add_argument("--name", help="the mount's name; by default, the source's")
    parser.add_argument("--as-host-root", action="store_true", help="allow writing through to a folder of root's")


def _mount(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    taken = [] if arguments.name else [each.mount_name for each in capsule.get().virtual_file_system_mounts]
    arguments.mount.mount_name = arguments.name or arguments.mount.mount_name
    (mount,) = specs.distinct([arguments.mount], taken, as_host_root=arguments.as_host_root)
    capsule.mount(mount)
    print(mount.mount_name)


def _declare_unmount(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("name", metavar="MOUNT", help="the mount's name or target")


def _unmount(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    found = capsule.get()
    capsule.unmount(specs.mount_name(arguments.name, found.virtual_file_system_mounts, found.directory))


def _declare_network(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument(
        "allow", metavar="HOST[:PORT]", nargs="*", help="the whole new allowlist; with none, no network"
    )


def _network(client: Client, arguments: Arguments) -> None:
    client.capsule(arguments.capsule).set_network(Network("allowlist" if arguments.allow else "none", arguments.allow))


def _declare_port(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("port", metavar="[HOST_PORT:]PORT", type=specs.port)
    parser.add_json()


def _port(client: Client, arguments: Arguments) -> None:
    address = client.capsule(arguments.capsule).forward_port(*arguments.port)
    if arguments.json:
        print_json(address)
    else:
        print(f"{address.host}:{address.port}")


INSTALL = Verb(_declare_install, _install, ["install box jq ripgrep", "install --remove box jq"])
USER = Verb(_declare_user, by_action, ["user add box builder", "user add box capsule --sudo-as root"])
MOUNT = Verb(_declare_mount, _mount, ["mount box .:/src:overlay", "mount box cache:/home/capsule/.cache"])
UNMOUNT = Verb(_declare_unmount, _unmount, ["unmount box /src"])
NETWORK = Verb(_declare_network, _network, ["network box example.com '*.example.org:8443'", "network box"])
PORT = Verb(_declare_port, _port, ["port box 8000", "port box 8080:8000"])
