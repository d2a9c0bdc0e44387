"""The endpoints that remove all containers, images, networks or volumes that are not in use."""

import contextlib
import re

from ..wire.errors import Conflict, NotFound
from .containers import remove
from .engine import Engine, Tree, has_labels, long_id, route, truths
from .http import HttpRequest
from .images import by_digest, tags_of
from .resources import volumes_in_use

# A volume that nobody named has 64 digits, or its container's id and a hash.
ANONYMOUS = re.compile(r"[0-9a-f]{64}|[0-9a-f-]{36}_[0-9a-f]{12}")
LABEL_FILTERS = ("label", "label!")


def _is_chosen(labels: dict[str, str], filters: dict[str, list[str]]) -> bool:
    is_spared = any(has_labels(labels, [each]) for each in filters.get("label!", ()))
    return has_labels(labels, filters.get("label", ())) and not is_spared


async def _used_bytes(engine: Engine) -> int:
    shares = await engine.client.disk_usage()
    return shares.capsules + shares.images + shares.volumes


async def _report(engine: Engine, request: HttpRequest, used_before: int, deleted: Tree) -> None:
    await request.answer(200, deleted | {"SpaceReclaimed": max(0, used_before - await _used_bytes(engine))})


@route("POST", "/containers/prune")
async def prune_containers(engine: Engine, request: HttpRequest) -> None:
    filters, used, deleted = request.filters(*LABEL_FILTERS), await _used_bytes(engine), []
    for listed in await engine.containers():
        # It may have been started while the earlier ones were removed.
        container = await engine.lookup(listed.id)
        if container and not container.is_running and _is_chosen(container.config["Labels"], filters):
            with contextlib.suppress(NotFound):
                await remove(engine, container, with_volumes=False)
                deleted.append(long_id(container.id))
    await _report(engine, request, used, {"ContainersDeleted": deleted})


@route("POST", "/images/prune")
async def prune_images(engine: Engine, request: HttpRequest) -> None:
    filters, used = request.filters("dangling", *LABEL_FILTERS), await _used_bytes(engine)
    in_use = {each.config["ImageID"] for each in await engine.containers()}
    deleted: list[Tree] = []
    for digest, images in (await by_digest(engine)).items():
        if digest in in_use or (tags_of(images) and all(truths(filters, "dangling"))):
            continue
        with contextlib.suppress(NotFound, Conflict):
            if _is_chosen((await engine.client.inspect_image(images[0].name)).settings.labels, filters):
                for image in images:
                    await engine.client.delete_image(image.name)
                    deleted += [{"Untagged": tag} for tag in tags_of([image])]
                deleted.append({"Deleted": digest})
    await _report(engine, request, used, {"ImagesDeleted": deleted})


@route("POST", "/networks/prune")
async def prune_networks(engine: Engine, request: HttpRequest) -> None:
    filters, deleted = request.filters(*LABEL_FILTERS), []
    for network in await engine.networks():
        if not network.members and _is_chosen(network.labels, filters):
            with contextlib.suppress(NotFound, Conflict):
                await engine.client.delete_network(network.name)
                deleted.append(network.name)
    await request.answer(200, {"NetworksDeleted": deleted})


@route("POST", "/volumes/prune")
async def prune_volumes(engine: Engine, request: HttpRequest) -> None:
    filters, used, deleted = request.filters("all", *LABEL_FILTERS), await _used_bytes(engine), []
    in_use = await volumes_in_use(engine)
    for volume in await engine.volumes():
        is_meant = any(truths(filters, "all")) or ANONYMOUS.fullmatch(volume.name)
        if is_meant and volume.name not in in_use and _is_chosen(volume.labels, filters):
            with contextlib.suppress(NotFound, Conflict):
                await engine.client.delete_volume(volume.name)
                deleted.append(volume.name)
    await _report(engine, request, used, {"VolumesDeleted": deleted})
