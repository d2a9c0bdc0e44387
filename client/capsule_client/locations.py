"""Where the socket and the state are when nobody says."""

import os

SYSTEM_SOCKET = "/run/capsuled/capsuled.sock"
SOCKET_NAME = "capsuled.sock"


def default_state() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "capsuled")


def own_socket() -> str:
    """Where this user's daemon listens."""
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return os.path.join(runtime, "capsuled", SOCKET_NAME)
    return SYSTEM_SOCKET if os.geteuid() == 0 else os.path.join(default_state(), SOCKET_NAME)


def search_path() -> list[str]:
    """A daemon links its socket into its state folder, where a session with other variables still finds it."""
    return list(dict.fromkeys([own_socket(), SYSTEM_SOCKET, os.path.join(default_state(), SOCKET_NAME)]))


def own_config() -> str:
    """The config file of this user's service."""
    folder = "/etc" if os.geteuid() == 0 else os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(folder, "capsuled.toml")
