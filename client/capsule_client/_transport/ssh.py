"""Connects to a daemon on another host. Each connection is an `ssh` that runs `capsule dial-stdio` there."""

import contextlib
import os
import shlex
import socket
import subprocess
import tempfile
import threading
import urllib.parse

from ..exceptions import ConnectionFailed
from ..wire.daemon import Info
from .codec import encode_call


def _argv(address: str, stay: bool) -> list[str]:
    try:
        url = urllib.parse.urlsplit(address)
        options = ["-p", str(url.port)] if url.port else []
    except ValueError as error:
        raise ConnectionFailed(f"{address!r} is not ssh://[USER@]HOST[:PORT][/SOCKET]: {error}") from None
    if url.username:
        options += ["-l", url.username]
    remote = ["capsule"]
    if url.path.strip("/"):
        remote += ["-H", urllib.parse.unquote(url.path)]
    remote.append("dial-stdio")
    if stay:
        remote.append("--stay")
    program = shlex.split(os.environ.get("CAPSULE_SSH") or "ssh")
    return [*program, "-T", *options, "--", url.hostname or "", shlex.join(remote)]


def connect(address: str, *, stay: bool) -> socket.socket:
    """Start ssh, and return a socket that leads to the daemon.

    It first waits for the daemon to answer, so that a failure can quote what ssh said.
    """
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryFile() as errors, contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        with theirs:
            fd = theirs.fileno()
            process = subprocess.Popen(_argv(address, stay), stdin=fd, stdout=fd, stderr=errors)
        threading.Thread(target=process.wait, daemon=True).start()
        answer = b""
        with contextlib.suppress(ConnectionError), ours.makefile("rb") as lines:
            ours.sendall(encode_call(Info()), socket.MSG_NOSIGNAL)
            # A login script may print something first.
            while (answer := lines.readline()) and b'"jsonrpc"' not in answer:
                pass
        if not answer:
            errors.seek(0)
            raise ConnectionFailed(
                f"cannot reach a daemon at {address}: {' '.join(errors.read().decode(errors='replace').splitlines())}"
            )
        on_failure.pop_all()
    return ours
