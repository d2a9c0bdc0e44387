"""The endpoints that copy tars into and out of a container, by way of a folder on the host."""

import base64
import contextlib
import os
import posixpath
import tarfile
import tempfile
from collections.abc import AsyncIterator
from typing import IO

import anyio.to_thread
import msgspec

from ..capsule import AsyncCapsule
from ..wire.errors import FileError
from ..wire.files import FileStatus
from .engine import Engine, route
from .http import ApiError, HttpRequest

# Go's bits for the kinds of file.
KIND_BITS = {"directory": 1 << 31, "symlink": 1 << 27}


def _confined(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """Keep a member within the folder, and leave it its permissions but not its owner."""
    if member.isdev():
        return None
    checked = (tarfile.data_filter if member.islnk() else tarfile.tar_filter)(member, folder)
    return checked.replace(mode=member.mode & 0o1777, uid=None, gid=None, uname=None, gname=None, deep=False)  # type: ignore[arg-type]


def _unpack(file: IO[bytes], folder: str) -> None:
    try:
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(folder, filter=_confined)
    except (tarfile.TarError, EOFError) as error:
        raise ApiError(400, f"the archive cannot be unpacked: {error}") from None


@contextlib.asynccontextmanager
async def unpacked(request: HttpRequest) -> AsyncIterator[str]:
    """Provide a private folder with what the request's tar holds."""
    with tempfile.TemporaryDirectory(prefix="capsule-") as private, tempfile.TemporaryFile() as file:
        await request.save(file)
        os.mkdir(folder := f"{private}/tree")
        await anyio.to_thread.run_sync(_unpack, file, folder)
        yield folder


async def _locate(engine: Engine, request: HttpRequest, key: str) -> tuple[AsyncCapsule, str, FileStatus]:
    capsule, path = engine.client.capsule((await engine.find(key)).id), posixpath.join("/", request.text("path"))
    try:
        return capsule, path, await capsule.stat(path, user="root")
    except FileError:
        raise ApiError(404, f"Could not find the file {path} in container {key}") from None


@route("PUT", "/containers/*/archive")
async def put_archive(engine: Engine, request: HttpRequest, key: str) -> None:
    capsule, path, found = await _locate(engine, request, key)
    if found.kind not in KIND_BITS:
        raise ApiError(400, f"extraction point {path} is not a directory")
    async with unpacked(request) as folder:
        await capsule.upload(f"{folder}/.", f"{path}/", user="root")
    await request.answer(200)


def _pack(path: str, name: str, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(path, name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))


@route("GET HEAD", "/containers/*/archive")
async def get_archive(engine: Engine, request: HttpRequest, key: str) -> None:
    capsule, path, found = await _locate(engine, request, key)
    name = posixpath.basename(path.rstrip("/")) or "."
    facts = {"name": name, "size": found.size, "mode": found.mode | KIND_BITS.get(found.kind, 0)}
    facts |= {"mtime": found.modified, "linkTarget": found.real_path if found.target else ""}
    headers = {"X-Docker-Container-Path-Stat": base64.b64encode(msgspec.json.encode(facts)).decode()}
    if request.method == "HEAD":
        await request.answer(200, headers=headers)
        return
    with tempfile.TemporaryDirectory(prefix="capsule-") as folder, tempfile.TemporaryFile() as file:
        if found.target:
            os.symlink(found.target, f"{folder}/copy")
        else:
            await capsule.download(path, f"{folder}/copy", user="root")
        await anyio.to_thread.run_sync(_pack, f"{folder}/copy", name, file)
        await request.send_tar(file, headers)
