"""`capsule secret`: store secrets and mount them."""

import getpass
import sys

from ...blocking import Client
from ...wire.base import MIB
from ...wire.settings import SecretMount
from ..output import print_json
from ..parser import Arguments, Parser, Verb, by_action


def _set_secret(client: Client, arguments: Arguments) -> None:
    """Store a secret that is read from standard input. An argument would show in `ps` and the shell's history."""
    value = getpass.getpass("value: ").encode() if sys.stdin.isatty() else sys.stdin.buffer.read(MIB + 1)
    # The newline that `echo` or an editor puts after a single line is no part of a token.
    single = value.removesuffix(b"\n").removesuffix(b"\r")
    if not arguments.exact and b"\n" not in single and single.isascii():
        value = single
    client.set_secret(arguments.name, value)


def _list_secrets(client: Client, arguments: Arguments) -> None:
    names = client.secrets()
    if arguments.json:
        print_json(names)
    else:
        print("".join(f"{name}\n" for name in names), end="")


def _mount_secret(client: Client, a: Arguments) -> None:
    client.capsule(a.capsule).mount_secret(SecretMount(a.name, a.name, a.user, a.variable, not a.no_redact, a.host))


def _declare(parser: Parser) -> None:
    store = parser.add_action("set", "store a secret, read from standard input", _set_secret)
    store.add_argument("--exact", action="store_true", help="keep the line ending of a one-line value")
    parser.add_action("ls", "list secrets' names", _list_secrets).add_json()
    parser.add_removal("secrets", Client.delete_secret)
    mount = parser.add_action("mount", "show a secret at /mnt/secrets/NAME", _mount_secret)
    mount.add_argument("-u", "--user", help="whose it is; by default, the default user's")
    mount.add_argument("--variable", metavar="NAME", help="also set this variable")
    mount.add_argument("--no-redact", action="store_true", help="do not mask it in output")
    mount.add_argument(
        "--host", metavar="HOST[:PORT]", action="append", default=[], help="give a placeholder, filled in for this host"
    )
    unmount = parser.add_action(
        "unmount", "take it away", lambda client, a: client.capsule(a.capsule).unmount_secret(a.name)
    )
    for each in (mount, unmount):
        each.add_capsule()
    for each in (store, mount, unmount):
        each.add_argument("name", metavar="NAME")


VERB = Verb(_declare, by_action, ["secret set token <token.txt", "secret mount box token --variable TOKEN"])
