"""`capsule rm`: end capsules and remove all that they left."""

from ...blocking import Client
from ...wire.errors import Conflict
from .. import overlays, subject
from ..output import complain, for_each
from ..parser import Arguments, Parser, Verb
from ..project.locating import Project
from ..project.visiting import has_running_call


def _declare(parser: Parser) -> None:
    parser.add_capsule("*", or_project=True)
    parser.add_labels()
    parser.add_argument("-f", "--force", action="store_true", help="with no capsule named: drop its unapplied work")
    parser.add_argument("-a", "--all", action="store_true", help="with no capsule named: what git ignores is work too")


def _remove_the_projects(client: Client, arguments: Arguments) -> None:
    capsule, summary, _ = subject.find(client, None)
    if not arguments.force and has_running_call(Project(summary.directory)):
        raise Conflict("a call is running in this project; wait for it, or end it with `capsule rm --force`")
    mounts = [] if arguments.force else overlays.of_host_folders(summary)
    reviews = [capsule.review_changes(mount.mount_name, skip_ignored=not arguments.all) for mount in mounts]
    if count := sum(map(overlays.count_work, reviews)):
        ways = "`capsule diff` shows them, `capsule apply` takes them, and `capsule rm --force` drops them"
        raise Conflict(f"this project's capsule has {overlays.counted(count, 'unapplied change')}; {ways}")
    capsule.delete()
    if ignored := sum(review.ignored for review in reviews):
        complain(f"dropped {overlays.counted(ignored, 'change')} to what git ignores")


def _rm(client: Client, arguments: Arguments) -> int:
    if arguments.label:
        if arguments.capsule:
            arguments.parser.error("give either capsules or labels")
        arguments.capsule = [each.id for each in client.capsules(labels=dict(arguments.label), own=True)]
    elif not arguments.capsule:
        _remove_the_projects(client, arguments)
    return for_each(arguments.capsule, lambda name: client.capsule(name).delete())


VERB = Verb(_declare, _rm, ["rm", "rm box", "rm -l run=7"])
