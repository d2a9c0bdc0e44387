"""The endpoints that tell what a container runs, uses and has changed."""

import os
import time
from datetime import UTC, datetime

import anyio

from .engine import Container, Engine, Tree, long_id, route
from .http import HttpRequest

CHANGE_KINDS = {"modified": 0, "added": 1, "deleted": 2}
SAMPLE_SECONDS = 1


@route("GET", "/containers/*/top")
async def top(engine: Engine, request: HttpRequest, key: str) -> None:
    stats = await engine.client.capsule((await engine.find_running(key)).id).stats()
    rows = [
        [str(each.pid), str(each.memory_bytes // 1024), f"{each.cpu_ms / 1000:.2f}s", each.command]
        for each in stats.processes
    ]
    await request.answer(200, {"Titles": ["PID", "RSS", "TIME", "CMD"], "Processes": rows})


async def _sample(engine: Engine, container: Container, previous: Tree) -> Tree:
    stats, limits = await engine.client.capsule(container.id).stats(), container.capsule.limits
    cores = os.cpu_count() or 1
    # Clients divide the growth of the container's time by that of all cores' time.
    cpu = {"cpu_usage": {"total_usage": (stats.cpu_ms or 0) * 10**6}, "system_cpu_usage": time.monotonic_ns() * cores}
    return {
        "id": long_id(container.id),
        "name": f"/{container.capsule.name}",
        "read": datetime.now(UTC),
        "cpu_stats": cpu | {"online_cpus": cores},
        "precpu_stats": previous.get("cpu_stats", {}),
        "memory_stats": {"usage": stats.memory_bytes, "limit": limits.memory_bytes or 0},
        "pids_stats": {"current": stats.process_count, "limit": limits.processes or 0},
        "networks": {},
        "blkio_stats": {},
    }


@route("GET", "/containers/*/stats")
async def stats(engine: Engine, request: HttpRequest, key: str) -> None:
    container = await engine.find(key)
    sample = await _sample(engine, container, {})
    if request.text("stream") and not request.flag("stream"):
        if container.is_running and not request.flag("one-shot"):
            await anyio.sleep(SAMPLE_SECONDS)
            sample = await _sample(engine, container, sample)
        await request.answer(200, sample)
        return
    async with request.streaming():
        await request.write_json(sample)
        while (found := await engine.lookup(container.id)) and found.state != "exited":
            await anyio.sleep(SAMPLE_SECONDS)
            await request.write_json(sample := await _sample(engine, container, sample))


@route("GET", "/containers/*/changes")
async def changes(engine: Engine, request: HttpRequest, key: str) -> None:
    found = await engine.client.capsule((await engine.find(key)).id).diff()
    await request.answer(200, [{"Path": each.path, "Kind": CHANGE_KINDS[each.change]} for each in found])
