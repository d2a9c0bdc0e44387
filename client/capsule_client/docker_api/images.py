"""The endpoints that find, name, move and remove images."""

import contextlib
import fnmatch
import os
import tarfile
import tempfile
from collections.abc import Iterable

import anyio
import msgspec

from .._transport.requests import new_id
from ..compose.support import ARCHITECTURES
from ..wire.errors import InvalidParams, NotFound, RpcError
from ..wire.images import ImageDetails, ImageInfo
from .describing import seconds
from .engine import Engine, Tree, has_labels, route, truths
from .http import ApiError, HttpRequest

ARCHITECTURE = ARCHITECTURES.get(os.uname().machine, os.uname().machine)
# What the daemon calls an image that was given no name.
UNNAMED = "built-"


async def by_digest(engine: Engine) -> dict[str, list[ImageInfo]]:
    found: dict[str, list[ImageInfo]] = {}
    for image in await engine.images():
        found.setdefault(image.digest, []).append(image)
    return found


def short_name(name: str) -> str:
    """Write an image's name as Docker shows it: with a tag, and without the usual registry."""
    name = name.removeprefix("docker.io/library/").removeprefix("docker.io/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def tags_of(images: Iterable[ImageInfo]) -> list[str]:
    return [short_name(each.name) for each in images if not each.name.startswith(UNNAMED)]


async def find_image(engine: Engine, key: str) -> ImageDetails:
    """Find an image by a name, or by the start of its id."""
    with contextlib.suppress(NotFound, InvalidParams):
        return await engine.client.inspect_image(key)
    start = f"sha256:{key.removeprefix('sha256:')}"
    matches = [images for digest, images in (await by_digest(engine)).items() if digest.startswith(start)]
    if len(matches) != 1 or len(start) < 10:
        raise ApiError(404, f"No such image: {key}")
    return await engine.client.inspect_image(matches[0][0].name)


def check_platform(request: HttpRequest) -> None:
    """Refuse a request for another platform than the host's."""
    asked = request.text("platform")
    if asked not in ("", "linux") and {ARCHITECTURE, os.uname().machine}.isdisjoint(asked.split("/")):
        raise ApiError(400, f"invalid platform {asked}: capsules run only linux/{ARCHITECTURE}")


def tagged(repository: str, tag: str) -> str:
    return f"{repository}{'@' if ':' in tag else ':'}{tag}" if tag else repository


@route("GET", "/images/json")
async def list_images(engine: Engine, request: HttpRequest) -> None:
    filters, listed = request.filters("reference", "label", "dangling"), []
    for digest, images in (await by_digest(engine)).items():
        tags, labels = tags_of(images), (await engine.client.inspect_image(images[0].name)).settings.labels
        names = [*tags, *(tag.rpartition(":")[0] for tag in tags)]
        is_named = (
            any(fnmatch.filter(names, each) for each in filters.get("reference", ())) or "reference" not in filters
        )
        is_as_dangling = all(each == (not tags) for each in truths(filters, "dangling"))
        if is_named and is_as_dangling and has_labels(labels, filters.get("label", ())):
            facts = {"Id": digest, "ParentId": "", "RepoTags": tags, "RepoDigests": [], "Labels": labels}
            sizes = {"Size": images[0].size_bytes, "SharedSize": -1, "Containers": -1}
            listed.append(facts | sizes | {"Created": seconds(images[0].date_created)})
    await request.answer(200, listed)


@route("GET", "/images/**/json")
async def inspect_image(engine: Engine, request: HttpRequest, key: str) -> None:
    image = await find_image(engine, key)
    settings = image.settings
    config: Tree = {
        "Env": [f"{name}={value}" for name, value in settings.variables.items()],
        "Cmd": settings.command or None,
        "Entrypoint": settings.entrypoint or None,
        "WorkingDir": settings.directory,
        "User": settings.user,
        "Labels": settings.labels,
        "ExposedPorts": {port: {} for port in settings.ports},
        "Volumes": {path: {} for path in settings.volumes},
        "StopSignal": settings.stop_signal,
    }
    tags = tags_of((await by_digest(engine)).get(image.digest, []))
    facts = {"Id": image.digest, "RepoTags": tags, "RepoDigests": [], "Created": image.date_created, "Config": config}
    await request.answer(200, facts | {"Size": image.size_bytes, "Os": "linux", "Architecture": ARCHITECTURE})


@route("GET", "/images/**/history")
async def history(engine: Engine, request: HttpRequest, key: str) -> None:
    image = await find_image(engine, key)
    await request.answer(200, [{"Id": image.digest, "Created": seconds(image.date_created), "Size": image.size_bytes}])


async def pull(engine: Engine, request: HttpRequest) -> None:
    check_platform(request)
    name = tagged(request.text("fromImage"), request.text("tag"))
    try:
        image = await engine.client.pull_image(name)
    except RpcError as error:
        raise ApiError(404, f"pull access denied for {name}, or it does not exist: {error}") from None
    async with request.streaming():
        for status in (f"Digest: {image.digest}", f"Status: Downloaded newer image for {name}"):
            await request.write_json({"status": status})


@route("POST", "/images/**/tag")
async def tag(engine: Engine, request: HttpRequest, key: str) -> None:
    await engine.client.tag_image(
        (await find_image(engine, key)).name, tagged(request.text("repo"), request.text("tag"))
    )
    await request.answer(201)


@route("DELETE", "/images/**")
async def delete_image(engine: Engine, request: HttpRequest, key: str) -> None:
    image = await find_image(engine, key)
    equals = (await by_digest(engine)).get(image.digest, [])
    doomed = equals if image.digest.removeprefix("sha256:").startswith(key.removeprefix("sha256:")) else [image]
    if not request.flag("force"):
        if len(doomed) > 1:
            raise ApiError(409, f"conflict: unable to delete {key} (must be forced) - it has several names")
        users = (each for each in await engine.containers() if each.config["ImageID"] == image.digest)
        if len(doomed) == len(equals) and (user := next(users, None)):
            raise ApiError(409, f"conflict: unable to delete {key} (must be forced) - {user.capsule.name} uses it")
    for each in doomed:
        await engine.client.delete_image(each.name)
    untagged = [{"Untagged": each} for each in tags_of(doomed)]
    await request.answer(200, untagged + [{"Deleted": image.digest}] * (len(doomed) == len(equals)))


@route("GET", "/images/(?:**/)?get")
async def save(engine: Engine, request: HttpRequest, key: str | None) -> None:
    if len(keys := [key] if key else request.values.get("names", [])) != 1:
        raise ApiError(501, "one image is saved at a time")
    with tempfile.TemporaryFile() as file:
        await engine.client.export_image((await find_image(engine, keys[0])).name, file)
        await request.send_tar(file)


def _saved_names(path: str) -> list[str]:
    try:
        with tarfile.open(path) as archive:
            manifest = archive.extractfile("manifest.json")
            (only,) = msgspec.json.decode(manifest.read() if manifest else b"", type=list[Tree])
    except tarfile.TarError, KeyError, ValueError, msgspec.DecodeError:
        raise ApiError(400, "the archive must be of one image, as `docker save` writes it") from None
    return list(only.get("RepoTags") or ())


@route("POST", "/images/load")
async def load(engine: Engine, request: HttpRequest) -> None:
    with tempfile.NamedTemporaryFile() as file:
        await request.save(file)
        names = await anyio.to_thread.run_sync(_saved_names, file.name)
        image = await engine.client.import_image(f"{UNNAMED}{new_id()}", f"docker-archive:{file.name}")
    for name in names:
        await engine.client.tag_image(image.name, name)
    if names:
        await engine.client.delete_image(image.name)
    async with request.streaming():
        for line in [f"Loaded image: {short_name(name)}" for name in names] or [f"Loaded image ID: {image.digest}"]:
            await request.write_json({"stream": f"{line}\n"})
