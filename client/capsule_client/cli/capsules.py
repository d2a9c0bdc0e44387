"""`start`, `ls`, `inspect`, `stop` and `rm`."""

from ..blocking import Client
from . import settings, values
from .display import SHORT_ID, between, print_owned
from .verb import Arguments, Parser, Verb, for_each, print_json


def _declare_start(parser: Parser) -> None:
    settings.declare_environment(parser)
    settings.declare_capsule(parser)
    add = parser.add_argument
    add("-c", "--command", metavar="TEXT", action="append", default=[], help="shell text to queue")
    add("--auto-terminate", action="store_true", help="end it once those commands have ended")
    add("--max-duration", metavar="DURATION", type=values.duration, help="end it after this long")
    add("--idle-timeout", metavar="DURATION", type=values.duration, help="end it after this long with nothing to do")
    add("--ephemeral", "--rm", action="store_true", help="remove its files when it ends")
    parser.add_json()


def _start(client: Client, arguments: Arguments) -> None:
    options = settings.start_options(arguments)
    options["commands"] = arguments.command
    options["auto_terminate"] = arguments.auto_terminate
    options["maximum_duration"] = arguments.max_duration
    options["idle_timeout"] = arguments.idle_timeout
    options["ephemeral"] = arguments.ephemeral
    capsule = settings.start_capsule(client, arguments, options)
    if arguments.json:
        print_json(capsule.get())
    else:
        print(capsule.id)


def _declare_ls(parser: Parser) -> None:
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="also those that have ended")
    add("-q", "--quiet", action="store_true", help="print only their ids")
    add(
        "-l",
        "--label",
        metavar="KEY=VALUE",
        type=values.label,
        action="append",
        default=[],
        help="only with this label",
    )
    parser.add_json()


def _ls(client: Client, arguments: Arguments) -> None:
    found = client.capsules(None if arguments.all else "Running", dict(arguments.label))
    if arguments.json:
        print_json(found)
    elif arguments.quiet:
        print("".join(f"{capsule.id}\n" for capsule in found), end="")
    else:
        rows = [(c.id[:SHORT_ID], c.name, c.image, c.status, between(c.date_created), c.failure_details) for c in found]
        print_owned(("ID", "NAME", "IMAGE", "STATUS", "AGE", ""), rows, [c.owner for c in found])


def _declare_stop(parser: Parser) -> None:
    parser.add_capsule("+")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--drain", action="store_true", help="let what is queued finish first")
    how("--kill", action="store_true", help="give its processes no grace")


def _stop(client: Client, arguments: Arguments) -> int:
    def stop(name: str) -> None:
        capsule = client.capsule(name)
        if arguments.kill:
            capsule.kill()
        else:
            capsule.terminate(drain=arguments.drain)

    return for_each(arguments.capsule, stop)


START = Verb(_declare_start, _start, ["start --name box", "start -c 'make' -c 'make test' --auto-terminate"])
LS = Verb(_declare_ls, _ls, ["ls", "ls --all --json"])
INSPECT = Verb(Parser.add_capsule, lambda client, a: print_json(client.capsule(a.capsule).get()), ["inspect box"])
STOP = Verb(_declare_stop, _stop, ["stop box", "stop --drain box"])
RM = Verb(
    lambda parser: parser.add_capsule("+"),
    lambda client, arguments: for_each(arguments.capsule, lambda name: client.capsule(name).delete()),
    ["rm box", "rm $(capsule ls -aq)"],
)
