"""`capsule stop`: end capsules, keeping their records and files."""

from ...blocking import Client
from ..output import for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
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


VERB = Verb(_declare, _stop, ["stop box", "stop --drain box"])
