"""`capsule sync`: bring the host's later changes into a capsule's overlays."""

from ...blocking import Client
from .. import mount_specs, overlays, subject
from ..output import harmless, print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    add = parser.add_argument
    parser.add_capsule("?", or_project=True)
    add("mount", metavar="MOUNT", nargs="?", help="its name or target; by default, every overlay")
    add("--prefer-host", metavar="PATH", nargs="+", action="extend", help="take the host's side of conflicts here")
    parser.add_json()


def _sync(client: Client, arguments: Arguments) -> None:
    found = subject.find(client, arguments.capsule)
    mounts = [mount for mount in overlays.mounted(found.summary) if mount.host_path]
    name = arguments.mount and mount_specs.mount_name(arguments.mount, mounts, found.summary.directory)
    chosen = found.select([mount for mount in mounts if name in (None, mount.mount_name)], arguments.prefer_host)
    preferred = [path for _, paths in chosen for path in paths or ()]
    synced = found.capsule.sync_changes(name, prefer_host=preferred, skip_ignored=found.is_project)
    if arguments.json:
        print_json(synced)
        return
    print(f"{synced.added} added, {synced.modified} modified, {synced.deleted} deleted")
    for checkout in synced.checkouts:
        print(harmless(overlays.checkout_line(checkout, "the capsule")))
    for path in synced.conflicts:
        print(f"changed on both sides, and kept as the capsule has it: {harmless(found.name(path))}")


VERB = Verb(_declare, _sync, ["sync box", "sync --prefer-host README.md"])
