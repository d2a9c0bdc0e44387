"""File calls. They run in a helper that has entered the capsule, with the rights of one of its users."""

import bisect
import contextlib
import errno
import functools
import io
import os
import stat
from collections.abc import Callable

from capsule_client.trees import records, writing
from capsule_client.trees.receiver import Receiver
from capsule_client.trees.removal import remove_tree
from capsule_client.trees.sender import Sender
from capsule_client.wire.descriptors import closing

from ...link.conventions import SECRETS
from ...link.failures import printable
from ...link.packets import Json
from ...linux.paths import open_regular, require_regular
from ..serving import Handler, Request
from .entering import acting_as
from .moving import move_across_mounts

KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
BUFFER_BYTES = 256 * 1024


def file_call(function: Callable[[Request, str], None]) -> Handler:
    @functools.wraps(function)
    def handle(request: Request) -> None:
        with acting_as(request["user"], deny_root=request["deny_root"]):
            function(request, request["path"])

    return handle


def _guarded_devices() -> set[int]:
    """No call gives a secret back, from its file or from the environment of a process."""
    return {os.stat(path).st_dev for path in (SECRETS, "/proc") if os.path.ismount(path)}


def _itself(path: str) -> str:
    """A trailing slash would make the kernel follow a last link."""
    return path.rstrip("/") or "/"


@file_call
def read(request: Request, path: str) -> None:
    with closing(open_regular(path, os.O_RDONLY)) as fd:
        found = os.fstat(fd)
        offset = request["offset"]
        length = request["length"]
        name = os.path.basename(os.path.realpath(path)) if found.st_dev == os.stat("/proc").st_dev else "mem"
        if found.st_dev in _guarded_devices() and name in ("environ", "mem"):
            raise PermissionError(errno.EACCES, "A secret can be read only by commands", path)
        # Files of /proc claim to be empty, and give a page at a time.
        data = os.pread(fd, min(length, max(found.st_size - offset, 4096)), offset)
        while (
            not found.st_size and len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data)))
        ):
            data += more
    request.reply(max(found.st_size, offset + len(data)) if data else found.st_size, data)


def _write(request: Request, path: str, content: writing.Content, offset: int | None) -> None:
    mode = request["mode"]
    try:
        old = os.stat(path)
        require_regular(old.st_mode, path)
    except FileNotFoundError:
        old = None
        require_regular(stat.S_IFDIR if path.endswith("/") else stat.S_IFREG, path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        if offset is None and not request["append"]:
            writing.write_file(os.fsencode(os.path.realpath(path)), old, content, mode)
            return
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if offset is None else 0)
        with closing(open_regular(path, flags, 0o666 if mode is None else 0o600)) as fd:
            if offset is None:
                writing.append(fd, content)
            else:
                os.lseek(fd, offset, os.SEEK_SET)
                writing.fill(fd, content)
            if mode is not None:
                os.fchmod(fd, mode)
    except OSError as error:
        error.filename = path
        raise


@file_call
def write(request: Request, path: str) -> None:
    _write(request, path, request.data, request["offset"])
    request.reply()


def _describe(path: str) -> Json:
    found = os.lstat(path)
    kind = KINDS.get(stat.S_IFMT(found.st_mode), "other")
    return {
        "name": printable(os.path.basename(path) or "/"),
        "kind": kind,
        "size": found.st_size,
        "mode": stat.S_IMODE(found.st_mode),
        "modified": found.st_mtime_ns,
        "target": printable(os.readlink(path)) if kind == "symlink" else None,
    }


@file_call
def status(request: Request, path: str) -> None:
    described = _describe(_itself(path))
    real = os.path.realpath(path)
    if described["name"] in (".", ".."):
        described["name"] = printable(os.path.basename(real) or "/")
    request.reply(described | {"realPath": printable(real)})


@functools.lru_cache(maxsize=1)
def _sorted_names(path: str, _version: tuple[int, ...]) -> list[bytes]:
    """Kept from page to page, or a listing would take quadratic time."""
    return sorted(os.listdir(os.fsencode(path)))


@file_call
def listing(request: Request, path: str) -> None:
    """A page's position is its last name in hex, since a name need not be UTF-8."""
    after = bytes.fromhex(request["after"])
    if not after:
        _sorted_names.cache_clear()
    # Opening it for each page checks this user's right to read it.
    with closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        found = os.fstat(fd)
    names = _sorted_names(path, (found.st_dev, found.st_ino, found.st_ctime_ns))
    start = bisect.bisect_right(names, after)
    end = start + request["limit"]
    items = []
    for name in names[start:end]:
        with contextlib.suppress(FileNotFoundError):
            items.append(_describe(f"{path}/{os.fsdecode(name)}"))
    request.reply({"items": items, "next": names[end - 1].hex() if len(names) > end else None})


@file_call
def mkdir(request: Request, path: str) -> None:
    os.makedirs(path, exist_ok=True)
    request.reply()


@file_call
def remove(request: Request, path: str) -> None:
    path = _itself(path)
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, "Name the folder itself to remove it", path)
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode) and not request["recursive"]:
            os.rmdir(path)
        else:
            remove_tree(path)
    except OSError as error:
        error.filename = path
        raise
    request.reply()


@file_call
def move(request: Request, path: str) -> None:
    path = _itself(path)
    destination = _itself(request["destination"])
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            error.filename = f"{path} to {destination}"
            raise
        move_across_mounts(path, destination, _guarded_devices())
    request.reply()


@file_call
def symlink(request: Request, path: str) -> None:
    # Finding the very link is what a repeated request does.
    if not (os.path.islink(path) and os.readlink(path) == request["target"]):
        try:
            os.symlink(request["target"], path)
        except OSError as error:
            error.filename = path
            raise
    request.reply()


def _client(request: Request, mode: str) -> io.FileIO:
    os.set_blocking(request.fds[0], True)
    return io.FileIO(request.fds[0], mode)


@file_call
def upload(request: Request, path: str) -> None:
    with io.BufferedReader(_client(request, "r"), BUFFER_BYTES) as stream:
        target = os.path.realpath(path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        Receiver(stream, lambda _: None).receive(os.fsencode(target))
    request.reply()


@file_call
def write_stream(request: Request, path: str) -> None:
    with io.BufferedReader(_client(request, "r"), BUFFER_BYTES) as stream:
        if records.read_record(stream)[0] != records.FILE:
            raise records.BrokenStream("the stream must hold one file")
        _write(request, path, records.read_content(stream, lambda _: None), None)
    request.reply()


@file_call
def download(request: Request, path: str) -> None:
    with io.BufferedWriter(_client(request, "w"), BUFFER_BYTES) as stream:
        Sender(stream, lambda _: None, _guarded_devices()).send(os.fsencode(path))
    request.reply()
