"""The launcher's start. It runs with the daemon's privileges.

It takes a mount namespace, and for a rootless daemon a user namespace in which it is root. Then it starts Python again
from a read-only mount, since `/proc/self/exe` leads there from every capsule.
"""

import os
import sys

from ...link.failures import Failure
from ...link.launcher_messages import RESTART, UNSHARE, Restart, Unshare
from ...linux.mounts import MS_REC, MS_SLAVE, bind_read_only, mount
from ...linux.process import CLONE_NEWNS, CLONE_NEWUSER, setns, unshare
from ..serving import Handlers, Link, Request


def _unshare(request: Request[Unshare, None]) -> None:
    """Take new namespaces, after joining the user namespace that came with the request, if any."""
    for namespace in request.fds:
        setns(namespace, CLONE_NEWUSER)
        os.close(namespace)
    unshare(CLONE_NEWNS | (CLONE_NEWUSER if request.fields["new_user"] else 0))
    request.reply()


def _restart(request: Request[Restart, None]) -> None:
    """Make the interpreter's file read-only, and execute it again."""
    # Mounts that the host makes later arrive here; ours never leave.
    mount("none", "/", flags=MS_REC | MS_SLAVE)
    program = os.path.realpath(sys.executable)
    bind_read_only(program, program)
    if not os.statvfs(program).f_flag & os.ST_RDONLY:
        raise Failure(f"{program} could not be made read-only")
    request.reply()
    os.execv(sys.executable, request.fields["argv"])


def boot_handlers() -> Handlers:
    handlers = Handlers()
    handlers.add(UNSHARE, _unshare)
    handlers.add(RESTART, _restart)
    return handlers


def main(fd: int) -> None:
    """Serve the link on this descriptor until the process restarts as the fork server."""
    link = Link(fd)
    handlers = boot_handlers()
    while request := link.receive():
        request.serve(handlers.find(request.op))
