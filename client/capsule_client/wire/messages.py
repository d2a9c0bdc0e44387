"""Rewords msgspec's validation errors for people."""

from typing import get_args

from .base import Identifier, Name, Text, Uuid
from .images import ImageName
from .settings import PackageName, UserName
from .times import Timespan

WORDS: dict[object, str] = {
    Text: "with no NUL character",
    Identifier: "that is a shell identifier",
    Uuid: "that is a UUID",
    Name: "of letters, digits and _.- that starts with neither . nor -",
    ImageName: "of letters, digits and _.:/@+- that starts with a letter or digit",
    UserName: "of letters, digits and _.- that starts with a letter or _",
    PackageName: "that names one package, and neither starts nor ends with -",
    Timespan: "that is a timespan, [d.]hh:mm:ss[.fffffff]",
}


def clarify(message: str) -> str:
    """Replace the regular expression in a validation error with words that say what it allows."""
    if "matching regex" in message:
        for kind, words in WORDS.items():
            message = message.replace(f"matching regex {get_args(kind)[1].pattern!r}", words)
    return message if message != "Expected `object`, got `array`" else "parameters go by name, in an object"
