"""`capsule shell`: open a shell in a capsule."""

import os

from ...wire.commands import DEFAULT_OUTPUT_LIMIT
from ..parser import Parser, Verb
from .exec import execute

LOGIN = "command -v bash >/dev/null && exec bash; exec sh"


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    parser.add_environment()
    parser.set_defaults(command=LOGIN, words=[], tty=os.isatty(0), interactive=True, no_input=False, json=False)
    parser.set_defaults(timeout=0, output_limit=DEFAULT_OUTPUT_LIMIT, detach=False, shell=None, schedule="immediate")


VERB = Verb(_declare, execute, ["shell box", "shell -u root box"])
