"""The endpoints that make an image: build, commit and import."""

import contextlib
import math
import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

import anyio
import msgspec

from .._transport.requests import new_id
from ..compose.translating import usual_allowlist
from ..wire.errors import CapsuleError, NotFound
from ..wire.images import BuildEvent, ImageInfo
from ..wire.settings import Network
from .archives import unpacked
from .engine import Engine, Tree, route
from .http import ApiError, HttpRequest
from .images import UNNAMED, check_platform, pull, tagged


class Amendments:
    """Lines of a Dockerfile that change an image's settings."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arguments: dict[str, str] = {}

    def _quoted(self, text: str) -> str:
        """Pass text as an argument of the build, since no quoting lets a Dockerfile hold a line break."""
        self.arguments[name := f"_{len(self.arguments)}"] = text
        self.lines.append(f"ARG {name}")
        return f'"${name}"'

    def set(self, instruction: str, pairs: Mapping[str, str]) -> None:
        if words := [f"{self._quoted(key)}={self._quoted(value)}" for key, value in pairs.items()]:
            self.lines.append(" ".join([instruction, *words]))

    async def apply(self, engine: Engine, base: str, names: Sequence[str]) -> ImageInfo:
        """Make an image with these names that is `base`, but for the changes."""
        text = "\n".join([f"FROM {base}", *self.lines])
        with tempfile.TemporaryDirectory(prefix="capsule-") as empty:
            return await engine.client.build(empty, names, text=text, arguments=self.arguments)


@contextlib.asynccontextmanager
async def _passing_name(engine: Engine) -> AsyncIterator[str]:
    """Provide a name for an image that is only a step on the way to another."""
    name = f"{UNNAMED}{new_id()}"
    try:
        yield name
    finally:
        with anyio.CancelScope(shield=True), contextlib.suppress(NotFound):
            await engine.client.delete_image(name)


def _texts(request: HttpRequest, name: str) -> dict[str, str]:
    given = msgspec.json.decode(request.text(name, "{}"), type=dict[str, str | None] | None) or {}
    return {key: value for key, value in given.items() if value is not None}


def _line(event: BuildEvent) -> str:
    lines = {"started": f"{event.text}\n", "cached": f"{event.text}\n ---> Using cache\n", "finished": ""}
    return lines.get(event.kind, event.data.decode(errors="replace"))


def _build_network(request: HttpRequest) -> Network:
    if (mode := request.text("networkmode", "default")) not in ("default", "bridge", "none"):
        raise ApiError(400, f"capsules cannot honour a build on the network {mode}")
    return Network("none") if mode == "none" else Network("allowlist", usual_allowlist())


def _last_lines(image: ImageInfo, is_quiet: bool) -> Iterator[Tree]:
    yield {"aux": {"ID": image.digest}}
    yield {"stream": f"{image.digest}\n" if is_quiet else f"Successfully built {image.digest[7:19]}\n"}


@route("POST", "/build")
async def build(engine: Engine, request: HttpRequest) -> None:
    if request.text("version", "1") != "1" or request.text("remote"):
        raise ApiError(501, "BuildKit's protocol and `remote` are not supported; set DOCKER_BUILDKIT=0")
    check_platform(request)
    network, arguments, labels = _build_network(request), _texts(request, "buildargs"), _texts(request, "labels")
    sender, lines = anyio.create_memory_object_stream[Tree](math.inf)

    async def build_as(context: str, names: Sequence[str]) -> ImageInfo:
        return await engine.client.build(
            context,
            names,
            dockerfile=os.path.join(context, request.text("dockerfile", "Dockerfile").lstrip("/")),
            arguments=arguments,
            target=request.text("target") or None,
            no_cache=request.flag("nocache"),
            network=network,
            progress=None if request.flag("q") else lambda event: sender.send_nowait({"stream": _line(event)}),
        )

    async def build_labelled(context: str, names: Sequence[str]) -> ImageInfo:
        (amendments := Amendments()).set("LABEL", labels)
        async with _passing_name(engine) as passing:
            await build_as(context, [passing])
            return await amendments.apply(engine, passing, names)

    async def run(context: str) -> None:
        with sender:
            try:
                image = await (build_labelled if labels else build_as)(context, request.values.get("t", ()))
            except CapsuleError as error:
                sender.send_nowait({"error": str(error), "errorDetail": {"message": str(error)}})
            else:
                for line in _last_lines(image, request.flag("q")):
                    sender.send_nowait(line)

    async with unpacked(request) as context, request.streaming(), anyio.create_task_group() as group, lines:
        group.start_soon(run, context)
        async for line in lines:
            await request.write_json(line)


def _names(request: HttpRequest) -> list[str]:
    return [tagged(repository, request.text("tag"))] if (repository := request.text("repo")) else []


def _settings_of(config: Tree) -> Amendments:
    """Return what gives an image a container's variables, labels, ports and command."""
    amendments = Amendments()
    amendments.set("ENV", dict(each.split("=", 1) for each in config["Env"]))
    amendments.set("LABEL", config["Labels"])
    amendments.lines += [f"EXPOSE {port}" for port in config["ExposedPorts"]]
    for key in ("Entrypoint", "Cmd"):
        amendments.lines.append(f"{key.upper()} {msgspec.json.encode(config.get(key) or []).decode()}")
    return amendments


@route("POST", "/commit")
async def commit(engine: Engine, request: HttpRequest) -> None:
    if any((await request.json()).values()):
        raise ApiError(501, "a commit takes no config; use `changes`")
    container = await engine.find(request.text("container"))
    amendments = _settings_of(container.config)
    amendments.lines += request.values.get("changes", ())
    async with _passing_name(engine) as passing:
        await engine.client.capsule(container.id).snapshot(passing)
        image = await amendments.apply(engine, passing, _names(request))
    await request.answer(201, {"Id": image.digest})


async def _import(engine: Engine, request: HttpRequest) -> None:
    if request.text("fromSrc") != "-":
        raise ApiError(501, "an import takes a tar in the request's body, and no URL")
    amendments = Amendments()
    amendments.lines += request.values.get("changes", ())
    async with _passing_name(engine) as passing:
        with tempfile.NamedTemporaryFile() as file:
            await request.save(file)
            await engine.client.import_image(passing, file.name)
        image = await amendments.apply(engine, passing, _names(request))
    async with request.streaming():
        await request.write_json({"status": image.digest})


@route("POST", "/images/create")
async def pull_or_import(engine: Engine, request: HttpRequest) -> None:
    await (pull if request.text("fromImage") else _import)(engine, request)
