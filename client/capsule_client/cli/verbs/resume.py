"""`capsule resume`: let paused capsules go on, or start ended ones again."""

from ...blocking import Client
from ..output import for_each
from ..parser import Arguments, Parser, Verb


def _declare(parser: Parser) -> None:
    parser.add_capsule("+")
    parser.add_variables()
    parser.add_argument("--forget-variables", action="store_true", help="do without those that are not given again")


def _resume(client: Client, a: Arguments) -> int:
    return for_each(
        a.capsule, lambda name: client.capsule(name).resume(variables=dict(a.env), forget_variables=a.forget_variables)
    )


VERB = Verb(_declare, _resume, ["resume box", "resume -e TOKEN box"])
