"""The default paths of the daemon's socket, state and config."""

import os

SYSTEM_SOCKET = "/run/capsuled/capsuled.sock"
SOCKET_NAME = "capsuled.sock"


def default_state() -> str:
    """Return the folder where this user's daemon keeps its state."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "capsuled")


def own_socket() -> str:
    """Return the path where this user's daemon listens."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return os.path.join(runtime, "capsuled", SOCKET_NAME)
    return SYSTEM_SOCKET if os.geteuid() == 0 else os.path.join(default_state(), SOCKET_NAME)


def search_path() -> list[str]:
    """Return the sockets to try, in order, when no address is given.

    The last is a link in the state folder, which finds the daemon even if `XDG_RUNTIME_DIR` has changed.
    """
    return list(dict.fromkeys([own_socket(), SYSTEM_SOCKET, os.path.join(default_state(), SOCKET_NAME)]))


def own_config() -> str:
    """Return the path of the config file of this user's daemon."""
    folder = "/etc" if os.geteuid() == 0 else os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(folder, "capsuled.toml")
