"""Finds the daemon, and starts one for the user when there is none."""

import contextlib
import os
import socket
import sys
import threading
import time

from ..exceptions import ConnectionFailed
from ..locations import SOCKET_NAME, SYSTEM_SOCKET, default_state, own_config, own_socket, search_path
from ..unix import short_address

SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_")
IDLE_SECONDS = 900
START_SECONDS = 60
# How long a daemon that lost the race for the lock waits for the winner.
RIVAL_SECONDS = 3


def connect(path: str) -> socket.socket:
    """Connect to the Unix socket at a path."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with short_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _try(paths: list[str]) -> tuple[socket.socket, str] | None:
    """Connect to the first of these sockets that accepts, and return the connection and its path."""
    for path in paths:
        with contextlib.suppress(OSError):
            return connect(path), path
    return None


def is_running(address: str) -> bool:
    """Say whether a daemon listens at the address or, if that is empty, at any of the usual ones."""
    found = _try([address] if address else search_path())
    if found:
        found[0].close()
    return found is not None


def _daemon_argv() -> list[str]:
    # An AppArmor profile goes by the program's path.
    program = os.path.join(os.path.dirname(sys.executable), "capsuled")
    argv = [program] if os.access(program, os.X_OK) else [sys.executable, "-P", "-m", "capsuled"]
    argv += ["--idle-exit", str(IDLE_SECONDS), "--socket", own_socket()]
    if os.path.lexists(own_config()):
        argv += ["--config", own_config()]
    return argv


def start_daemon() -> tuple[socket.socket, str]:
    """Start a daemon for this user, and return a connection to it and its socket's path."""
    import subprocess  # Rarely needed, and slow to import.

    log = os.path.join(default_state(), "daemon.log")
    os.makedirs(default_state(), exist_ok=True)
    with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as output:
        start = output.tell()
        # What systemd told the caller's service is not meant for the daemon.
        env = {name: value for name, value in os.environ.items() if not name.startswith(SYSTEMD_VARIABLES)}
        daemon = subprocess.Popen(
            _daemon_argv(), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
        )
    threading.Thread(target=daemon.wait, daemon=True).start()
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        if found := _try([own_socket(), os.path.join(default_state(), SOCKET_NAME)]):
            return found
        if daemon.returncode is not None:
            deadline = min(deadline, time.monotonic() + RIVAL_SECONDS)
        time.sleep(0.01)
    with open(log, errors="replace") as lines:
        lines.seek(start)
        raise ConnectionFailed(f"cannot start a daemon: {lines.read()[-2000:].strip()} (the log is {log})")


class Dialer:
    """Opens connections to one daemon. Once it has reached one it stays with it, since its capsules are there."""

    def __init__(self, address: str | os.PathLike[str] | None) -> None:
        self.address = os.fspath(address or os.environ.get("CAPSULED_SOCKET", ""))
        self._given = bool(self.address)
        self.is_remote = self.address.startswith("ssh://")
        self.reached = False

    def dial(self, *, to_keep: bool = False) -> socket.socket:
        """Open a connection. Over ssh, one that is `to_keep` stays open even while the daemon restarts."""
        if self.is_remote:
            from . import ssh  # Rarely needed, and slow to import.

            connection = ssh.connect(self.address, stay=to_keep)
        elif self.address:
            connection = connect(self.address)
        else:
            connection, self.address = _try(search_path()) or start_daemon()
        self.reached = True
        return connection

    def revive(self) -> None:
        """Start the daemon again, if it is the user's own. Any other has someone else to restart it."""
        link = os.path.join(default_state(), SOCKET_NAME)
        if not self._given and os.path.realpath(link) == os.path.realpath(self.address):
            start_daemon()[0].close()

    def explain(self, error: OSError) -> ConnectionFailed:
        """Turn a failure to connect into an error that gives the remedy."""
        if isinstance(error, ConnectionFailed):
            return error
        remedy = "start capsuled there, or give no socket to have one started for you"
        if isinstance(error, PermissionError):
            remedy = "join the group capsuled" if self.address == SYSTEM_SOCKET else "ask its owner for access"
        return ConnectionFailed(f"cannot reach a daemon at {self.address}: {error.strerror or error}; {remedy}")
