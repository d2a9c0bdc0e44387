"""What `run`, `start`, `here` and `mcp` share: the options that describe a new capsule, and starting it."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from .._progress import progress_bar
from .._transport.requests import new_id
from ..blocking import Capsule, Client
from ..exceptions import OperationFailed
from ..options import StartOptions
from ..wire.errors import CapsuleError, NotFound
from ..wire.images import ImageSettings, ImportProgress
from ..wire.settings import Limits, Network, NetworkMode, Policy
from . import mount_specs, values
from .parser import Arguments, Parser

PROGRESS_SECONDS = 0.25


def declare(parser: Parser) -> None:
    """Add the options that describe a new capsule."""
    add = parser.add_argument_group("the capsule").add_argument
    add(
        "--image",
        default="host",
        help="an image, which is pulled unless it is here, or a snapshot; by default, the host's programs",
    )
    add("--name", help="a name to use instead of its id")
    add("-l", "--label", metavar="KEY=VALUE", type=values.label, action="append", default=[], help="for `ls --label`")
    many = functools.partial(add, action="append", default=[])
    many(
        "-v", "--volume", metavar="MOUNT", type=mount_specs.mount, help=f"{mount_specs.MOUNT}: {mount_specs.MOUNT_HELP}"
    )
    add("--as-host-root", action="store_true", help="allow writing through to a folder of root's")
    many(
        "--secret",
        metavar="NAME[:VARIABLE][@HOST,...]",
        type=values.secret,
        help="mount a secret, perhaps also as a variable; with hosts, a placeholder that is filled in for those",
    )
    many("--allow", metavar="HOST[:PORT]", help="let it reach this host, *.domain or *")
    many("--join", metavar="NETWORK[:ALIAS,...]", type=values.membership, help="put it on this private network")
    add("--hostname", metavar="NAME", help="what it calls itself (capsule)")
    add("--network", choices=["none", "allowlist", "full"], help="by default none, or allowlist with --allow")
    many("-p", "--publish", metavar="[HOST_PORT:]PORT", type=values.port, help="reach this port from the host")
    many("--add-user", metavar="NAME[:SUDO_AS,...]", type=values.user, help="add a user")
    many("--install", metavar="PACKAGE", help="install a package first")
    add("-m", "--memory", metavar="SIZE", type=values.size, help="its memory limit; by default, half the host's")
    add("--cpus", metavar="COUNT", type=float, help="how many cores' time it may use")
    add("--pids-limit", metavar="COUNT", type=int, help="how many processes it may have (4096)")
    add("--disk", metavar="SIZE", type=values.size, help="how much it may write to its own files")
    add("--deny", metavar="PATTERN", action="append", default=[], help="refuse command lines that match")
    add("--no-root", action="store_true", help="refuse commands that ask for root")


def start_options(arguments: Arguments) -> StartOptions:
    """Turn those options into the keyword arguments of `Client.start`."""
    mode: NetworkMode = arguments.network or ("allowlist" if arguments.allow else "none")
    return {
        "name": arguments.name,
        "image": arguments.image,
        "labels": dict(arguments.label),
        "default_user": arguments.user,
        "directory": arguments.workdir,
        "variables": dict(arguments.env),
        "mounts": mount_specs.distinct(arguments.volume, as_host_root=arguments.as_host_root),
        "secret_mounts": arguments.secret,
        "network": Network(mode, arguments.allow, arguments.join),
        "hostname": arguments.hostname,
        "users": arguments.add_user,
        "packages": arguments.install,
        "limits": Limits(arguments.memory, arguments.cpus, arguments.pids_limit, arguments.disk),
        "policy": Policy(arguments.deny, not arguments.no_root),
    }


def _wait_for_first(capsule: Capsule, count: int) -> None:
    """Wait for the first entries of the queue, and raise if one fails."""
    for entry in capsule.history()[:count]:
        final = capsule.get_command(entry.id)
        if final.status != "Finished":
            raise OperationFailed(final)


@contextlib.contextmanager
def showing_copies(capsule: Capsule) -> Iterator[None]:
    """On a terminal, show how far the copy of a host folder is while the block waits for it."""
    if not sys.stderr.isatty():
        yield
        return
    is_over = threading.Event()

    def show() -> None:
        with contextlib.ExitStack() as stack:
            bar = None
            while not is_over.wait(PROGRESS_SECONDS):
                with contextlib.suppress(CapsuleError):
                    if copying := capsule.get().copying:
                        bar = bar or stack.enter_context(progress_bar("copying", in_bytes=False))
                        bar.show(copying.done, copying.total)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


@contextlib.contextmanager
def showing_import(label: str, *, hidden: bool = False) -> Iterator[Callable[[ImportProgress], object]]:
    """On a terminal, show how far an import or a pull is."""
    with progress_bar(label, hidden=hidden) as bar:
        yield lambda update: bar.show(update.done, update.total)


def pull_if_missing(client: Client, image: str) -> ImageSettings:
    """Return the settings of an image, which is pulled unless it is here."""
    with contextlib.suppress(NotFound):
        return client.inspect_image(image).settings
    with showing_import(f"pulling {image}") as show:
        client.pull_image(image, if_missing=True, progress=show)
    return client.inspect_image(image).settings


def publish_ports(capsule: Capsule, arguments: Arguments) -> None:
    for port, host_port in arguments.publish:
        address = capsule.forward_port(port, host_port)
        print(f"capsule: port {port} is at {address.host}:{address.port}", file=sys.stderr)


def start_capsule(client: Client, arguments: Arguments, options: StartOptions) -> Capsule:
    """Start a capsule, wait for its users and packages, and publish its ports. If that fails, delete it."""
    options["id"] = new_id()
    capsule = client.capsule(options["id"])
    is_started = False
    if options["image"] != "host":
        pull_if_missing(client, options["image"])
    try:
        with showing_copies(capsule):
            client.start(**options)
        is_started = True
        if count := len(arguments.add_user + arguments.install):
            _wait_for_first(capsule, count)
        publish_ports(capsule, arguments)
    except BaseException as error:
        if is_started or not isinstance(error, Exception):
            with contextlib.suppress(NotFound):
                capsule.delete()
        raise
    return capsule
