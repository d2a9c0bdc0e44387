"""`capsule run`: run one command in a new capsule, which is then removed."""

import contextlib

from ...blocking import Capsule, Client
from ...wire.errors import NotFound
from .. import attached, new_capsule, overlays
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    attached.declare(parser)
    new_capsule.declare(parser)
    parser.add_command(after_capsule=False)


def _end(capsule: Capsule, *, has_overlay: bool, printed_result: bool) -> None:
    """End the capsule, and delete it unless it has changes to apply or output files that the printed result names."""
    if has_overlay or printed_result:
        capsule.terminate()
    has_changes = has_overlay and overlays.offer_changes(capsule)
    if not has_changes and not printed_result:
        capsule.delete()


def _run(client: Client, arguments: Arguments) -> int:
    if arguments.image != "host" and not arguments.words and arguments.command is None:
        settings = new_capsule.pull_if_missing(client, arguments.image)
        arguments.words = settings.entrypoint + settings.command
        arguments.workdir = arguments.workdir or settings.directory or "/"
    line = attached.command_line(arguments)
    options = new_capsule.start_options(arguments)
    has_overlay = any(mount.mode == "overlay" for mount in options["mounts"])
    options["ephemeral"] = not has_overlay
    options["ends_with_client"] = True
    capsule = new_capsule.start_capsule(client, arguments, options)
    try:
        return attached.run(capsule, line, arguments, attached.command_options(arguments))
    finally:
        with contextlib.suppress(NotFound):
            _end(capsule, has_overlay=has_overlay, printed_result=arguments.json)


VERB = Verb(
    _declare,
    _run,
    [
        "run --image app",
        "run -- python3 -c 'print(6 * 7)'",
        "run -v .:/src:overlay -w /src --timeout 5m -c 'make && make test'",
    ],
)
