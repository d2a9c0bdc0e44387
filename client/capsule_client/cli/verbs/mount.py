"""`capsule mount`: mount a host folder or a volume in a capsule."""

from ...blocking import Client
from .. import mount_specs, new_capsule
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument(
        "mount",
        metavar=mount_specs.MOUNT.partition("[")[0],
        type=mount_specs.mount,
        help=f"{mount_specs.MOUNT}: {mount_specs.MOUNT_HELP}",
    )
    parser.add_argument("--name", help="the mount's name; by default, the source's")
    parser.add_argument("--as-host-root", action="store_true", help="allow writing through to a folder of root's")


def _mount(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    taken = [] if arguments.name else [each.mount_name for each in capsule.get().virtual_file_system_mounts]
    arguments.mount.mount_name = arguments.name or arguments.mount.mount_name
    (mount,) = mount_specs.distinct([arguments.mount], taken, as_host_root=arguments.as_host_root)
    with new_capsule.showing_copies(capsule):
        capsule.mount(mount)
    print(mount.mount_name)


VERB = Verb(_declare, _mount, ["mount box .:/src:overlay", "mount box cache:/home/capsule/.cache"])
