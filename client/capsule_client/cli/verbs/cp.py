"""`capsule cp`: copy files into or out of a capsule."""

import os
import re

from ..._progress import progress_bar
from ...blocking import Client
from ..parser import Arguments, Parser, Verb

REMOTE = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]*):(.*)", re.DOTALL)


def _declare(parser: Parser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a path here, or CAPSULE:PATH; FOLDER/. copies its contents")
    parser.add_argument("destination", metavar="DESTINATION", help="the other of the two")
    parser.add_argument("-u", "--user", help="whose rights to use in the capsule")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _size_of(path: str) -> int:
    files = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(os.lstat(file).st_size for file in files) if os.path.isdir(path) else os.stat(path).st_size


def _cp(client: Client, arguments: Arguments) -> None:
    source = REMOTE.fullmatch(arguments.source)
    destination = REMOTE.fullmatch(arguments.destination)
    if bool(source) == bool(destination):
        arguments.parser.error("exactly one of the two must be CAPSULE:PATH")
    with progress_bar("copying", hidden=arguments.quiet) as bar:
        if source:
            client.capsule(source[1]).download(
                source[2] or ".", arguments.destination, user=arguments.user, progress=bar.advance
            )
        elif destination:
            bar.expect(lambda: _size_of(arguments.source))
            client.capsule(destination[1]).upload(
                arguments.source, destination[2] or ".", user=arguments.user, progress=bar.advance
            )


VERB = Verb(_declare, _cp, ["cp ./src box:", "cp box:build/report.html .", "cp ./data/. box:/srv/data"])
