"""`capsule start`: start a capsule and print its id."""

from ...blocking import Client
from .. import new_capsule, values
from ..output import print_json
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_environment()
    new_capsule.declare(parser)
    add = parser.add_argument
    add("-c", "--command", metavar="TEXT", action="append", default=[], help="shell text to queue")
    add("--auto-terminate", action="store_true", help="end it once those commands have ended")
    add("--max-duration", metavar="DURATION", type=values.duration, help="end it after this long")
    add("--idle-timeout", metavar="DURATION", type=values.duration, help="end it after this long with nothing to do")
    add("--store-variables", action="store_true", help="keep its variables on the disk, so that a resume needs none")
    add("--stop-on-failure", action="store_true", help="end it when a command of its queue fails")
    add("--ephemeral", "--rm", action="store_true", help="remove its files when it ends")
    parser.add_json()


def _start(client: Client, arguments: Arguments) -> None:
    options = new_capsule.start_options(arguments)
    options["commands"] = arguments.command
    options["auto_terminate"] = arguments.auto_terminate
    options["maximum_duration"] = arguments.max_duration
    options["idle_timeout"] = arguments.idle_timeout
    options["store_variables"] = arguments.store_variables
    options["stop_on_failure"] = arguments.stop_on_failure
    options["ephemeral"] = arguments.ephemeral
    capsule = new_capsule.start_capsule(client, arguments, options)
    if arguments.json:
        print_json(capsule.get())
    else:
        print(capsule.id)


VERB = Verb(_declare, _start, ["start --name box", "start -c 'make' -c 'make test' --auto-terminate"])
