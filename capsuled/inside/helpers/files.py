"""File calls. They run in a helper that has entered the capsule, with the rights of one of its users."""

import bisect
import contextlib
import errno
import functools
import io
import os
import shutil
import stat
from collections.abc import Callable

from capsule_client.wire import tree
from capsule_client.wire.descriptors import closing

from ..init.attachments import SECRETS
from ..link import Handler, Json, Request, printable
from ..linux.paths import open_regular, openat2
from .entering import acting_as
from .removal import remove_tree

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
        found, offset, length = os.fstat(fd), request["offset"], request["length"]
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


def _write_at(fd: int, offset: int, data: bytes) -> None:
    with open(fd, "wb", closefd=False) as file:
        file.seek(offset)
        file.write(data)


def _replace_content(fd: int, data: bytes) -> None:
    """The part that needs new space goes first, so that a full disk leaves the old content whole."""
    size = os.fstat(fd).st_size
    try:
        _write_at(fd, size, data[size:])
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, size)
        raise
    _write_at(fd, 0, data[:size])
    os.ftruncate(fd, len(data))


@file_call
def write(request: Request, path: str) -> None:
    mode, offset = request["mode"], request["offset"]
    flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if request["append"] else 0)
    try:
        fd = open_regular(path, flags, 0o666 if mode is None else 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        fd = open_regular(path, flags, 0o666 if mode is None else 0o600)
    try:
        if offset is None and not request["append"]:
            _replace_content(fd, request.data)
        else:
            _write_at(fd, offset or 0, request.data)
        if mode is not None:
            os.fchmod(fd, mode)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)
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
    described, real = _describe(_itself(path)), os.path.realpath(path)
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
    end, items = start + request["limit"], []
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
        if stat.S_ISDIR(os.lstat(path).st_mode):
            remove_tree(path) if request["recursive"] else os.rmdir(path)
        else:
            os.unlink(path)
    except OSError as error:
        error.filename = path
        raise
    request.reply()


@file_call
def move(request: Request, path: str) -> None:
    path, destination = _itself(path), _itself(request["destination"])
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            error.filename = f"{path} to {destination}"
            raise
        _move_across_mounts(path, destination)
    request.reply()


def _refuse_a_mount(path: str) -> None:
    """Device numbers cannot tell: those of an overlay's files may be its layers'."""
    with closing(os.open(os.path.dirname(path), os.O_PATH)) as parent:
        try:
            os.close(openat2(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, root=parent, mounts=False))
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise OSError(errno.EBUSY, "Something is mounted there", path) from None
            error.filename = path
            raise


def _copy(path: str, target: str, copies: dict[tuple[int, int], str]) -> None:
    """With what a rename would keep: links between files and, as far as the user may, owners."""
    found = os.lstat(path)
    if found.st_dev in _guarded_devices() or stat.S_IFMT(found.st_mode) not in (*KINDS, stat.S_IFIFO):
        raise PermissionError(errno.EACCES, "A secret, a socket or a device cannot move to another mount", path)
    if stat.S_ISDIR(found.st_mode):
        _refuse_a_mount(path)
        os.mkdir(target, 0o700)
        for name in os.listdir(path):
            _copy(f"{path}/{name}", f"{target}/{name}", copies)
    elif (first := copies.setdefault((found.st_dev, found.st_ino), target)) != target:
        os.link(first, target, follow_symlinks=False)
    elif stat.S_ISFIFO(found.st_mode):
        os.mkfifo(target)
    else:
        shutil.copyfile(path, target, follow_symlinks=False)
    with contextlib.suppress(OSError):
        os.lchown(target, found.st_uid, found.st_gid)
    shutil.copystat(path, target, follow_symlinks=False)


def _move_across_mounts(path: str, destination: str) -> None:
    """The copy takes its place by a rename, so the destination is treated as on one mount."""
    parent = os.path.dirname(path)
    _refuse_a_mount(path)
    if not os.access(parent, os.W_OK):
        number = errno.EROFS if os.statvfs(parent).f_flag & os.ST_RDONLY else errno.EACCES
        raise OSError(number, os.strerror(number), path)
    beside = f"{os.path.dirname(destination)}/.moving-{os.urandom(6).hex()}"
    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    try:
        _copy(path, beside, {})
        os.rename(beside, destination)
    except OSError, RecursionError:
        with contextlib.suppress(OSError):
            remove_tree(beside) if is_folder else os.unlink(beside)
        raise
    remove_tree(path) if is_folder else os.unlink(path)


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
        tree.Receiver(stream, lambda _: None).receive(os.fsencode(target))
    request.reply()


@file_call
def download(request: Request, path: str) -> None:
    with io.BufferedWriter(_client(request, "w"), BUFFER_BYTES) as stream:
        tree.Sender(stream, lambda _: None, _guarded_devices()).send(os.fsencode(path))
    request.reply()
