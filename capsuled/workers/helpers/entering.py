"""Moving a helper into a capsule's files, for good, as its root.

It stays outside the capsule's PID namespace, where no command can see or signal it.
"""

import contextlib
import os
from collections.abc import Iterator

from ...link.failures import Failure
from ...linux import process
from ...linux.idmap import IdMap
from ...linux.paths import write_setting
from ..accounts import Account
from ..identity import Identities
from ..init.setup import COMMAND_CAPABILITIES
from ..sealing import forbid_imports
from ..serving import Request

_entered: list[Identities] = []


def join_cgroups(request: Request) -> None:
    for path in request["cgroups"]:
        write_setting(path, "0")


def enter(request: Request) -> None:
    from . import file_calls, renames, users  # noqa: F401 - nothing can be imported afterwards

    identities = Identities(IdMap(request["ids"]))
    join_cgroups(request)
    forbid_imports()
    process.setns(request.fds[0], process.CLONE_NEWUSER | process.CLONE_NEWNS)
    process.close_all_but(request.link.socket.fileno())
    os.chdir("/")
    identities.assume_root()
    # With one id there is no other to switch to, so capabilities would outrank the user's rights.
    process.capset([] if identities.ids.single else COMMAND_CAPABILITIES)
    process.prctl(process.PR_SET_DUMPABLE, 0)
    _entered.append(identities)
    request.reply()


def identities() -> Identities:
    return _entered[0]


@contextlib.contextmanager
def acting_as(user: str, *, deny_root: bool) -> Iterator[Account]:
    account = identities().find(user)
    if deny_root and account.uid == 0:
        raise Failure("the policy has allowElevated false, and the user is root", "denied")
    try:
        identities().enter(account)
        yield account
    finally:
        identities().leave()
