"""`capsule completion`: print a shell's completion script.

The script asks this program for the words to offer, so they are never out of date.
"""

import argparse
import contextlib

from ..._transport.dial import is_running
from ...blocking import Client
from ...wire.errors import CapsuleError
from ..parser import Arguments, Parser, Verb
from . import VERBS, load_verb

_BASH = """_capsule() { mapfile -t COMPREPLY < <(capsule completion words -- "${COMP_WORDS[@]:1:COMP_CWORD}"); }
complete -o default -F _capsule capsule"""
SCRIPTS = {
    "bash": _BASH,
    "zsh": """_capsule() { compadd -- ${(f)"$(capsule completion words -- "${(@)words[2,CURRENT]}")"} || _files; }
compdef _capsule capsule""",
    "fish": "complete -c capsule -a '(capsule completion words -- (commandline -opc)[2..] (commandline -ct)\"\")'",
}


def _candidates(client: Client, before: list[str], current: str) -> list[str]:
    """List what could be typed after the words `before`."""
    if not before:
        return list(VERBS)
    if before[0] not in VERBS or "--" in before:
        return []
    parser = load_verb(before[0])[1]
    for word in before[1:]:
        parser = parser.verbs.get(word, parser)
    if current.startswith("-"):
        return parser.options()
    # Pressing Tab must not start a daemon.
    if parser.verbs or not is_running(client.address):
        return list(parser.verbs)
    with contextlib.suppress(CapsuleError):
        if before[-1] == "--image":
            return ["host", *(image.name for image in client.images())]
        return [capsule.name or capsule.id for capsule in client.capsules()]
    return []


def _declare(parser: Parser) -> None:
    parser.add_argument("shell", metavar="SHELL", choices=[*SCRIPTS, "words"], help=", ".join(SCRIPTS))
    parser.add_argument("typed", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _completion(client: Client, arguments: Arguments) -> None:
    if arguments.shell in SCRIPTS:
        print(SCRIPTS[arguments.shell])
        return
    typed = arguments.typed
    if typed[:1] == ["--"]:
        typed = typed[1:]
    *before, current = typed or [""]
    print("".join(f"{word}\n" for word in _candidates(client, before, current) if word.startswith(current)), end="")


VERB = Verb(_declare, _completion, ["completion bash >~/.local/share/bash-completion/completions/capsule"])
