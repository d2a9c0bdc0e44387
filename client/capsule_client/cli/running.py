"""`run`, `exec` and `shell`."""

import contextlib
import os
from typing import IO, Any, cast

from .._exit_status import exit_status_of
from .._transport.io import drive
from .._transport.streams import CHUNK
from ..blocking import Capsule, Client
from ..exceptions import DeadlineExceeded
from ..options import CommandLine, CommandOptions, RunOptions, SpawnOptions
from ..terminal import Terminal
from ..wire.commands import DEFAULT_OUTPUT_LIMIT, DEFAULT_RETAIN
from ..wire.errors import NotFound
from ..wire.results import RunResult
from . import settings, specs, values
from .verb import Arguments, Parser, Verb, complain, print_json

LOGIN = "command -v bash >/dev/null && exec bash; exec sh"


def _report(capsule: Capsule, result: RunResult) -> int:
    ending = drive(exit_status_of(capsule.inner.command(result.command_id), result))
    if result.status in ("killed", "timed_out"):
        complain(f"the command was stopped: {ending.why}")
    return ending.status


def _declare_command(parser: Parser) -> None:
    add = parser.add_argument
    add("-c", "--command", metavar="TEXT", help="shell text to run, instead of a program")
    add("-i", "--interactive", action="store_true", help="pass standard input on even when it is a terminal")
    add("-n", "--no-input", action="store_true", help="do not pass standard input on")
    add("-t", "--tty", action="store_true", help="run on a terminal")
    add("--timeout", metavar="DURATION", type=values.duration, default=0, help="stop it after this long")
    add("--output-limit", metavar="SIZE", type=values.size, default=DEFAULT_OUTPUT_LIMIT, help="stop it past this (1G)")
    add("--json", action="store_true", help="print the result as JSON, instead of the output")
    settings.declare_environment(parser)


def _command_line(arguments: Arguments) -> CommandLine:
    if bool(arguments.words) == (arguments.command is not None):
        arguments.parser.error("give either a program, after --, or shell text with -c")
    line: CommandLine = arguments.words or arguments.command
    return line


def _raw(fd: int, mode: str) -> IO[Any]:
    return open(fd, mode, buffering=0, closefd=False)


def _standard_input(arguments: Arguments) -> IO[Any] | None:
    with contextlib.suppress(OSError):
        # A terminal is passed on only when asked for, and /dev/null needs no passing on.
        piped = not (os.isatty(0) or os.path.samestat(os.fstat(0), os.stat(os.devnull)))
        if not arguments.no_input and (piped or arguments.interactive or arguments.tty):
            return _raw(0, "rb")
    return None


def _command_options(arguments: Arguments) -> CommandOptions:
    return {
        "deadline_ms": max(1, round(arguments.timeout * 1000)) if arguments.timeout else 0,
        "output_limit_bytes": arguments.output_limit,
        "interactive": arguments.tty,
        "variables": {"TERM": os.environ["TERM"]} if arguments.tty and "TERM" in os.environ else {},
    }


def _run_attached(capsule: Capsule, line: CommandLine, arguments: Arguments, base: CommandOptions) -> int:
    streams = () if arguments.json else (_raw(1, "wb"), _raw(2, "wb"))
    options = cast(RunOptions, base)
    options["terminal"] = Terminal(_standard_input(arguments), *streams)
    options["retain"] = DEFAULT_RETAIN if arguments.json else 0
    try:
        result = capsule.run(line, **options)
    except DeadlineExceeded as overdue:
        result = overdue.result
    if arguments.json:
        print_json(result)
    return _report(capsule, result)


def _declare_run(parser: Parser) -> None:
    _declare_command(parser)
    settings.declare_capsule(parser)
    parser.add_command(after_capsule=False)


def _run(client: Client, arguments: Arguments) -> int:
    line = _command_line(arguments)
    options = settings.start_options(arguments)
    has_overlay = any(mount.mode == "overlay" for mount in options["mounts"])
    options["ephemeral"] = not has_overlay
    options["ends_with_client"] = True
    capsule = settings.start_capsule(client, arguments, options)
    try:
        return _run_attached(capsule, line, arguments, _command_options(arguments))
    finally:
        with contextlib.suppress(NotFound):
            if has_overlay or arguments.json:
                capsule.terminate()
            # A result that is printed names files, which must outlast us.
            if not ((has_overlay and offer_changes(capsule)) or arguments.json):
                capsule.delete()


def offer_changes(capsule: Capsule) -> bool:
    mounts = specs.overlays(capsule.get())
    changed = {mount.mount_name: count for mount in mounts if (count := len(capsule.diff(mount.target or "/")))}
    id = capsule.id[:8]
    if changed:
        names = [mount.mount_name for mount in mounts if mount.host_path and mount.mount_name in changed]
        takes = "".join(f"  take them:   capsule apply {id} {name}\n" for name in names)
        summary = f"kept capsule {id} for its {sum(changed.values())} changes"
        complain(f"{summary}\n  review them: capsule diff --patch {id}\n{takes}  drop them:   capsule rm {id}")
    return bool(changed)


def _declare_exec(parser: Parser) -> None:
    _declare_command(parser)
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="run it in the background and print its id; input needs -i")
    add("--shell", metavar="NAME", help="carry directory, variables and functions over from commands of this name")
    add("--schedule", choices=["sequential", "async", "immediate"], help="its place in the capsule's queue")
    parser.add_command(after_capsule=True)


def _exec(client: Client, arguments: Arguments) -> int:
    line = _command_line(arguments)
    options = _command_options(arguments)
    capsule = client.capsule(arguments.capsule)
    options["variables"] = {**options["variables"], **dict(arguments.env)}
    options["directory"] = arguments.workdir
    options["user"] = arguments.user
    options["shell"] = arguments.shell
    # A person at a terminal should neither wait for the queue nor hold it up.
    options["schedule"] = arguments.schedule or ("immediate" if arguments.tty else None)
    if not arguments.detach:
        return _run_attached(capsule, line, arguments, options)
    source = _standard_input(arguments) if arguments.interactive and not os.isatty(0) else None
    command = capsule.spawn(line, **cast(SpawnOptions, {**options, "input": source is not None}))
    result = command.describe().result
    if result.status in ("spawn_failed", "blocked"):
        complain(result.stderr.strip())
        return _report(capsule, result)
    if source:
        while data := source.read(CHUNK):
            command.write(data)
        command.write(close=True)
    if arguments.json:
        print_json(result)
    else:
        print(command.id)
    return 0


def _declare_shell(parser: Parser) -> None:
    parser.add_capsule()
    settings.declare_environment(parser)
    parser.set_defaults(command=LOGIN, words=[], tty=os.isatty(0), interactive=True, no_input=False, json=False)
    parser.set_defaults(timeout=0, output_limit=DEFAULT_OUTPUT_LIMIT, detach=False, shell=None, schedule="immediate")


RUN = Verb(
    _declare_run,
    _run,
    ["run -- python3 -c 'print(6 * 7)'", "run -v .:/src:overlay -w /src --timeout 5m -c 'make && make test'"],
)
EXEC = Verb(_declare_exec, _exec, ["exec box -- git status", "exec -it box python3", "exec -d box -c 'npm start'"])
SHELL = Verb(_declare_shell, _exec, ["shell box", "shell -u root box"])
