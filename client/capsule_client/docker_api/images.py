"""The endpoints about images."""

import contextlib
import fnmatch
import math
import os
import tarfile
import tempfile

import anyio
import msgspec

from .._transport.requests import new_id
from ..compose.support import ARCHITECTURES
from ..compose.translating import usual_allowlist
from ..wire.errors import CapsuleError, InvalidParams, NotFound, RpcError
from ..wire.images import BuildEvent, ImageDetails, ImageInfo
from ..wire.settings import Network
from .archives import unpacked
from .describing import seconds
from .engine import Engine, Tree, has_labels, route
from .http import ApiError, HttpRequest

ARCHITECTURE = ARCHITECTURES.get(os.uname().machine, os.uname().machine)
# What the daemon calls an image that was given no name.
UNNAMED = "built-"


async def _by_digest(engine: Engine) -> dict[str, list[ImageInfo]]:
    found: dict[str, list[ImageInfo]] = {}
    for image in await engine.images():
        found.setdefault(image.digest, []).append(image)
    return found


def _tags(images: list[ImageInfo]) -> list[str]:
    names = (each.name for each in images if not each.name.startswith(UNNAMED))
    return [name if ":" in name.rpartition("/")[2] else f"{name}:latest" for name in names]


async def find_image(engine: Engine, key: str) -> ImageDetails:
    """Find an image by a name, or by the start of its id."""
    with contextlib.suppress(NotFound, InvalidParams):
        return await engine.client.inspect_image(key)
    start = f"sha256:{key.removeprefix('sha256:')}"
    matches = [images for digest, images in (await _by_digest(engine)).items() if digest.startswith(start)]
    if len(matches) != 1 or len(start) < 10:
        raise ApiError(404, f"No such image: {key}")
    return await engine.client.inspect_image(matches[0][0].name)


def _name(repository: str, tag: str) -> str:
    return f"{repository}{'@' if ':' in tag else ':'}{tag}" if tag else repository


@route("GET", "/images/json")
async def list_images(engine: Engine, request: HttpRequest) -> None:
    filters, listed = request.filters("reference", "label", "dangling"), []
    for digest, images in (await _by_digest(engine)).items():
        tags, labels = _tags(images), (await engine.client.inspect_image(images[0].name)).settings.labels
        names = [*tags, *(tag.rpartition(":")[0] for tag in tags)]
        is_named = (
            any(fnmatch.filter(names, each) for each in filters.get("reference", ())) or "reference" not in filters
        )
        is_as_dangling = all((each in ("true", "1")) == (not tags) for each in filters.get("dangling", ()))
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
    }
    tags = _tags((await _by_digest(engine)).get(image.digest, []))
    facts = {"Id": image.digest, "RepoTags": tags, "RepoDigests": [], "Created": image.date_created, "Config": config}
    await request.answer(200, facts | {"Size": image.size_bytes, "Os": "linux", "Architecture": ARCHITECTURE})


@route("GET", "/images/**/history")
async def history(engine: Engine, request: HttpRequest, key: str) -> None:
    image = await find_image(engine, key)
    await request.answer(200, [{"Id": image.digest, "Created": seconds(image.date_created), "Size": image.size_bytes}])


@route("POST", "/images/create")
async def pull(engine: Engine, request: HttpRequest) -> None:
    if not (repository := request.text("fromImage")):
        raise ApiError(501, "only a pull is supported here; use `capsule image import`")
    name = _name(repository, request.text("tag"))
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
        (await find_image(engine, key)).name, _name(request.text("repo"), request.text("tag"))
    )
    await request.answer(201)


@route("DELETE", "/images/**")
async def delete_image(engine: Engine, request: HttpRequest, key: str) -> None:
    image = await find_image(engine, key)
    equals = (await _by_digest(engine)).get(image.digest, [])
    doomed = equals if image.digest.removeprefix("sha256:").startswith(key.removeprefix("sha256:")) else [image]
    if len(doomed) > 1 and not request.flag("force"):
        raise ApiError(409, f"conflict: unable to delete {key} (must be forced) - it has several names")
    for each in doomed:
        await engine.client.delete_image(each.name)
    untagged = [{"Untagged": each} for each in _tags(list(doomed))]
    await request.answer(200, untagged + [{"Deleted": image.digest}] * (len(doomed) == len(equals)))


def _line(event: BuildEvent) -> str:
    lines = {"started": f"{event.text}\n", "cached": f"{event.text}\n ---> Using cache\n", "finished": ""}
    return lines.get(event.kind, event.data.decode(errors="replace"))


@route("POST", "/build")
async def build(engine: Engine, request: HttpRequest) -> None:
    mode = request.text("networkmode", "default")
    if (
        request.text("version", "1") != "1"
        or request.text("remote")
        or request.text("labels", "{}") not in ("{}", "null")
    ):
        raise ApiError(501, "BuildKit's protocol, `remote` and `labels` are not supported; set DOCKER_BUILDKIT=0")
    if mode not in ("default", "bridge", "none"):
        raise ApiError(400, f"capsules cannot honour a build on the network {mode}")
    arguments = msgspec.json.decode(request.text("buildargs", "{}"), type=dict[str, str | None] | None) or {}
    sender, lines = anyio.create_memory_object_stream[Tree](math.inf)

    async def run(context: str) -> None:
        with sender:
            try:
                image = await engine.client.build(
                    context,
                    request.values.get("t", ()),
                    dockerfile=os.path.join(context, request.text("dockerfile", "Dockerfile").lstrip("/")),
                    arguments={name: value for name, value in arguments.items() if value is not None},
                    target=request.text("target") or None,
                    no_cache=request.flag("nocache"),
                    network=Network("none") if mode == "none" else Network("allowlist", usual_allowlist()),
                    progress=None if request.flag("q") else lambda event: sender.send_nowait({"stream": _line(event)}),
                )
            except CapsuleError as error:
                sender.send_nowait({"error": str(error), "errorDetail": {"message": str(error)}})
                return
            sender.send_nowait({"aux": {"ID": image.digest}})
            last = image.digest if request.flag("q") else f"Successfully built {image.digest[7:19]}"
            sender.send_nowait({"stream": f"{last}\n"})

    async with unpacked(request) as context, request.streaming(), anyio.create_task_group() as group, lines:
        group.start_soon(run, context)
        async for line in lines:
            await request.write_json(line)


@route("POST", "/commit")
async def commit(engine: Engine, request: HttpRequest) -> None:
    """Make an image of a container's files. Its settings are those of the container's image, with any `changes`."""
    if any((await request.json()).values()):
        raise ApiError(501, "a commit takes no config; use `changes`")
    container, passing = await engine.find(request.text("container")), f"commit-{new_id()}"
    image = await engine.client.capsule(container.id).snapshot(passing)
    name = _name(request.text("repo"), request.text("tag")) or f"{UNNAMED}{image.digest[7:19]}"
    try:
        if changes := request.values.get("changes"):
            with tempfile.TemporaryDirectory() as empty:
                image = await engine.client.build(empty, name, text="\n".join([f"FROM {passing}", *changes]))
        else:
            await engine.client.tag_image(passing, name)
    finally:
        with anyio.CancelScope(shield=True):
            await engine.client.delete_image(passing)
    await request.answer(201, {"Id": image.digest})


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
        for line in [f"Loaded image: {name}" for name in names] or [f"Loaded image ID: {image.digest}"]:
            await request.write_json({"stream": f"{line}\n"})
