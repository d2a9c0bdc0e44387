"""`capsule image`: import, list or delete images."""

from ..._progress import progress_bar
from ...blocking import Client
from ...wire.images import ImportProgress
from ..output import print_json
from ..parser import Arguments, Parser, Verb, by_action
from ..tables import amount, between, print_owned


def _import(client: Client, arguments: Arguments) -> None:
    shown = 0

    def show(update: ImportProgress) -> None:
        nonlocal shown
        bar.expect(lambda: update.total)
        bar.advance(update.done - shown)
        shown = update.done

    with progress_bar("importing", hidden=arguments.quiet) as bar:
        image = client.import_image(arguments.name, arguments.source, auth_file=arguments.authfile, progress=show)
    if arguments.json:
        print_json(image)
    else:
        print(image.digest)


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
    add.add_argument("--authfile", metavar="FILE", help="a registry's credentials, as `skopeo login` writes them")
    add.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    add.add_json()
    parser.add_action("ls", "list images", _list).add_json()
    parser.add_removal("images", Client.delete_image)


VERB = Verb(_declare, by_action, ["image import debian docker://debian:12", "image import app docker-archive:app.tar"])
