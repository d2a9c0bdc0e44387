"""`capsule apply`: write an overlay mount's changes to its host folder."""

from ...blocking import Capsule, Client
from .. import mount_specs, overlays
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_argument("mount", metavar="MOUNT", nargs="?", help="its name or target, if there are several")
    parser.add_json()


def _overlay_to_apply(capsule: Capsule, given: str | None) -> str:
    """Return the name of the overlay that the user means, whether or not it is still mounted."""
    if given and mount_specs.is_mount_name(given):
        return given
    found = capsule.get()
    mounts = overlays.mounted(found) + [mount for mount, _ in overlays.unmounted_changes(capsule, found)]
    return mount_specs.mount_name(given, [mount for mount in mounts if mount.host_path], found.directory)


def _apply(client: Client, arguments: Arguments) -> None:
    capsule = client.capsule(arguments.capsule)
    applied = capsule.apply_changes(_overlay_to_apply(capsule, arguments.mount))
    summary = f"{applied.added} added, {applied.modified} modified, {applied.deleted} deleted"
    if arguments.json:
        print_json(applied)
    else:
        print(summary)


VERB = Verb(_declare, _apply, ["apply box", "apply box /src"])
