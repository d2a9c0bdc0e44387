"""Moving a helper into a capsule's files, for good, as its root.

It stays outside the capsule's PID namespace, where no command can see or signal it.
"""

import os

from ....link.failures import Failure
from ....link.file_messages import Enter, FileCall
from ....linux import process
from ....linux.idmap import IdMap
from ....linux.paths import write_setting
from ...identity import COMMAND_CAPABILITIES, Identities
from ...sealing import forbid_imports
from ...serving import Handler, Request


def join_cgroups(paths: list[str]) -> None:
    """Move this process into a capsule's cgroups, so that what it uses is charged to the capsule."""
    for path in paths:
        write_setting(path, "0")


def enter(request: Request[Enter, None]) -> Identities:
    """Join the user and mount namespaces of the init whose pidfd came with the request, as the capsule's root."""
    identities = Identities(IdMap(request.fields["ids"]))
    join_cgroups(request.fields["cgroups"])
    forbid_imports()
    process.setns(request.fds[0], process.CLONE_NEWUSER | process.CLONE_NEWNS)
    process.close_all_but(request.link.socket.fileno())
    os.chdir("/")
    identities.assume_root()
    # With one id there is no other to switch to, so capabilities would outrank the user's rights.
    process.capset([] if identities.ids.single else COMMAND_CAPABILITIES)
    process.prctl(process.PR_SET_DUMPABLE, 0)
    return identities


class AsUser:
    """Wraps the handler of a file call, so that it runs as the user whom each request names."""

    def __init__(self, identities: Identities) -> None:
        self._identities = identities

    def __call__[Fields: FileCall, Result](self, handler: Handler[Fields, Result]) -> Handler[Fields, Result]:
        def handle(request: Request[Fields, Result]) -> None:
            account = self._identities.find(request.fields["user"])
            if request.fields["deny_root"] and account.uid == 0:
                raise Failure("the policy has allowElevated false, and the user is root", "denied")
            try:
                self._identities.enter(account)
                handler(request)
            finally:
                self._identities.leave()

        return handle
