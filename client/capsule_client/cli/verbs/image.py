"""`capsule image`: pull, import, list, export or delete images."""

import contextlib
import os
import sys

from ...blocking import Client
from ...wire.errors import InvalidParams
from ...wire.images import ImageInfo
from ..new_capsule import showing_import
from ..output import print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..tables import amount, between, print_owned


def _print(image: ImageInfo, arguments: Arguments) -> None:
    if arguments.json:
        print_json(image)
    else:
        print(image.digest)


def _import(client: Client, a: Arguments) -> None:
    with showing_import("importing", hidden=a.quiet) as show:
        image = client.import_image(a.name, a.source, auth_file=a.authfile, progress=show)
    _print(image, a)


def _pull(client: Client, a: Arguments) -> None:
    with showing_import("pulling", hidden=a.quiet) as show:
        image = client.pull_image(a.name, auth_file=a.authfile, progress=show)
    _print(image, a)


def _export(client: Client, arguments: Arguments) -> None:
    path = arguments.output or arguments.file or "-"
    if path == "-" and sys.stdout.isatty():
        raise InvalidParams("an archive does not belong on a terminal; name a file")
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(1 if path == "-" else path, "wb", closefd=path != "-") as stream:
            client.export_image(arguments.name, stream)
        return
    # A failure leaves the file that was there.
    beside = f"{os.path.realpath(path)}.{os.getpid()}.part"
    try:
        with open(beside, "xb") as file:
            client.export_image(arguments.name, file)
        os.rename(beside, os.path.realpath(path))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(beside)


def _prune(client: Client, _: Arguments) -> None:
    print(f"dropped {amount(client.prune_build_cache())} of built steps")


def _list(client: Client, arguments: Arguments) -> None:
    found = client.images()
    rows = ((image.name, image.digest[7:19], amount(image.size_bytes), between(image.date_created)) for image in found)
    owners = [image.owner for image in found]
    if arguments.json:
        print_json(found)
    else:
        print_owned(("NAME", "DIGEST", "SIZE", "AGE"), rows, owners)


def _declare(parser: Parser) -> None:
    add = parser.add_action("import", "import an image", _import)
    add.add_argument("name", metavar="NAME")
    add.add_argument(
        "source", metavar="SOURCE", help="a folder, a tar, oci:…, oci-archive:…, docker-archive:… or docker://…"
    )
    pull = parser.add_action("pull", "pull an image, in the place of any that has its name", _pull)
    inspect = parser.add_action(
        "inspect", "print an image's settings as JSON", lambda c, a: print_json(c.inspect_image(a.name))
    )
    tag = parser.add_action(
        "tag", "give an image one more name", lambda client, a: client.tag_image(a.name, a.new_name)
    )
    export = parser.add_action("export", "write an image as an archive that podman and Docker load", _export)
    for each in (pull, inspect, tag, export):
        each.add_argument("name", metavar="NAME")
    tag.add_argument("new_name", metavar="NEW_NAME")
    export.add_argument("file", metavar="FILE", nargs="?", help="by default, standard output")
    export.add_argument("-o", "--output", metavar="FILE", help="the same as FILE")
    for each in (add, pull):
        each.add_argument("--authfile", metavar="FILE", help="a registry's credentials, as `skopeo login` writes them")
        each.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        each.add_json()
    parser.add_action("prune", "empty the cache of built steps", _prune)
    parser.add_action("ls", "list images", _list).add_json()
    parser.add_removal("images", Client.delete_image)


VERB = Verb(
    _declare, by_action, ["image pull debian:12", "image export app app.tar", "image import app docker-archive:app.tar"]
)
