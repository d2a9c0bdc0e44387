"""`capsule python`: run Python code in a capsule's interpreter, which keeps its state."""

import math
import sys

from ..._transport.requests import new_id
from ...blocking import Client
from ...wire.checkpoints import RunCode
from .. import values
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule()
    add = parser.add_argument
    add("code", metavar="CODE", nargs="?", help="by default, standard input")
    add("--timeout", metavar="DURATION", type=values.duration, default=0, help="interrupt it after this long")
    add("--json", action="store_true", help="print the result as JSON, with what was displayed")


def _python(client: Client, arguments: Arguments) -> int:
    code = sys.stdin.read().removeprefix("\ufeff") if arguments.code is None else arguments.code
    result = client.call(RunCode(arguments.capsule, code, math.ceil(arguments.timeout * 1000), new_id()))
    error = result.error
    if arguments.json:
        print_json(result)
    else:
        sys.stdout.write(result.stdout + ("" if result.value is None else f"{result.value}\n"))
        sys.stdout.flush()
        sys.stderr.write(result.stderr + ((error.traceback or f"{error.name}: {error.message}\n") if error else ""))
    return 124 if result.timed_out else int(error is not None)


VERB = Verb(_declare, _python, ["python box 'x = 6'", "python box 'x * 7'"])
