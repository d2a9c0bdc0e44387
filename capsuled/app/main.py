"""The `capsuled` program."""

import argparse
import os
import resource
import sys

import trio

from capsule_client.locations import default_state, own_socket
from capsule_client.wire.framing import keep_large_buffers

from ..base.config import Config, StartupError, load_config
from ..link.failures import explain
from ..rpc.features import version
from ..store.layout import Layout
from .daemon import serve_daemon
from .logs import configure_logging


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="capsuled", description="Own sandboxes and run commands in them.")
    parser.add_argument("--socket", metavar="PATH", help=f"where to listen (default: {own_socket()})")
    parser.add_argument("--state-dir", metavar="DIR", help=f"where to keep everything (default: {default_state()})")
    parser.add_argument("--config", metavar="FILE.toml", help="settings; the options above win over it")
    parser.add_argument("--cgroup", metavar="DIR", help="a delegated cgroup for capsules, perhaps relative to our own")
    parser.add_argument("--idle-exit", metavar="SECONDS", type=float, help="leave after this long with nothing to do")
    parser.add_argument("--version", action="version", version=version())
    return parser.parse_args()


def _run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config) if arguments.config else Config()
    config.cgroup = arguments.cgroup or config.cgroup
    configure_logging(config.log_level)
    keep_large_buffers()
    os.umask(0o022)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    layout = Layout(os.path.expanduser(arguments.state_dir or config.state_dir or default_state()))
    path = os.path.abspath(os.path.expanduser(arguments.socket or config.socket or own_socket()))
    os.chdir("/")
    trio.run(serve_daemon, config, layout, path, arguments.idle_exit)


def main() -> None:
    problem = None
    try:
        _run(_parse())
    except* (StartupError, OSError) as group:
        problem = group.exceptions[0]
    sys.exit(f"capsuled: {explain(problem) if isinstance(problem, OSError) else problem}")
