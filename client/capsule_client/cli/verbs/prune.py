"""`capsule prune`: remove the capsules that have ended."""

import contextlib

from ...blocking import Client
from ...wire.capsules import CapsuleSummary
from ...wire.errors import CapsuleEnded
from ..output import complain, for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_labels()
    parser.add_argument("--caches", action="store_true", help="also the cache of built steps")


def _why_kept(client: Client, found: CapsuleSummary) -> str | None:
    capsule = client.capsule(found.id)
    mounts = [each for each in found.virtual_file_system_mounts + found.unmounted_overlays if each.mode == "overlay"]
    if any(each.own_copy for each in mounts):
        return "it is a project's"
    with contextlib.suppress(CapsuleEnded):
        for each in mounts:
            if capsule.diff(each.target or "/") if each.volume else capsule.review_changes(each.mount_name).has_work:
                return f"its overlay {each.mount_name} has unapplied changes"
    return None


def _prune(client: Client, arguments: Arguments) -> int:
    listed = client.capsules(labels=dict(arguments.label), own=True)
    ended = {each.id: each for each in listed if each.date_ended}

    def remove(id: str) -> None:
        if why := _why_kept(client, ended[id]):
            complain(f"kept {ended[id].name or id}, since {why}")
        else:
            client.capsule(id).delete()
            print(id)

    if arguments.caches:
        client.prune_build_cache()
    return for_each(ended, remove)


VERB = Verb(_declare, _prune, ["prune", "prune -l run=7"])
