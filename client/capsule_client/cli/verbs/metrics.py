"""`capsule metrics`: print the daemon's figures for Prometheus."""

from ...blocking import Client
from ..parser import Arguments, Verb


def _metrics(client: Client, arguments: Arguments) -> None:
    print(client.metrics(), end="")


VERB = Verb(lambda _: None, _metrics, ["metrics >capsuled.prom"])
