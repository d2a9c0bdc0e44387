"""File calls. They run in a helper that has entered the capsule, with the rights of one of its users."""

import bisect
import contextlib
import errno
import io
import os
import stat
from typing import Literal

from capsule_client.trees import records, writing
from capsule_client.trees.receiver import Receiver
from capsule_client.trees.removal import remove_tree
from capsule_client.trees.sender import Sender

from ....link.conventions import SECRETS
from ....link.failures import printable
from ....link.file_messages import (
    FileCall,
    FileFacts,
    FolderPage,
    LinkPath,
    ListFolder,
    MovePath,
    ReadRange,
    RemovePath,
    WriteContent,
    WriteRange,
)
from ....linux.descriptors import closing
from ....linux.paths import open_regular, require_regular
from ...serving import Request
from .moving import move_across_mounts

KINDS: dict[int, Literal["file", "directory", "symlink", "other"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}
BUFFER_BYTES = 256 * 1024


def _guarded_devices() -> set[int]:
    """Return the devices of the secrets' folder and of `/proc`, from which no file call may give a secret away."""
    return {os.stat(path).st_dev for path in (SECRETS, "/proc") if os.path.ismount(path)}


def _without_last_slash(path: str) -> str:
    """Strip trailing slashes, which would make the kernel follow a link at the end of the path."""
    return path.rstrip("/") or "/"


def read(request: Request[ReadRange, int]) -> None:
    """Reply with a file's size and a range of its bytes."""
    path = request.fields["path"]
    with closing(open_regular(path, os.O_RDONLY)) as fd:
        found = os.fstat(fd)
        offset = request.fields["offset"]
        length = request.fields["length"]
        name = os.path.basename(os.path.realpath(path)) if found.st_dev == os.stat("/proc").st_dev else "mem"
        if found.st_dev in _guarded_devices() and name in ("environ", "mem"):
            raise PermissionError(errno.EACCES, "A secret can be read only by commands", path)
        # Files of /proc claim to be empty, and give a page at a time.
        data = os.pread(fd, min(length, max(found.st_size - offset, 4096)), offset)
        while not found.st_size and len(data) < length:
            more = os.pread(fd, length - len(data), offset + len(data))
            if not more:
                break
            data += more
    request.reply(max(found.st_size, offset + len(data)) if data else found.st_size, data=data)


def _write(fields: WriteContent, content: writing.Content, offset: int | None) -> None:
    """Replace a file, add to it, or write at an offset. Missing folders above it are made."""
    path = fields["path"]
    mode = fields["mode"]
    try:
        old = os.stat(path)
        require_regular(old.st_mode, path)
    except FileNotFoundError:
        old = None
        require_regular(stat.S_IFDIR if path.endswith("/") else stat.S_IFREG, path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        if offset is None and not fields["append"]:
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


def write(request: Request[WriteRange, None]) -> None:
    _write(request.fields, request.data, request.fields["offset"])
    request.reply()


def _describe(path: str) -> FileFacts:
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


def status(request: Request[FileCall, FileFacts]) -> None:
    """Describe an entry without following it if it is a link, and give the path that it resolves to."""
    path = request.fields["path"]
    described = _describe(_without_last_slash(path))
    real = os.path.realpath(path)
    if described["name"] in (".", ".."):
        described["name"] = printable(os.path.basename(real) or "/")
    described["realPath"] = printable(real)
    request.reply(described)


class FolderLister:
    """Lists folders in pages. It keeps the last folder's sorted names, or a listing would take quadratic time."""

    def __init__(self) -> None:
        self._version: tuple[str, int, int, int] | None = None
        self._names: list[bytes] = []

    def list_page(self, request: Request[ListFolder, FolderPage]) -> None:
        """Reply with one page. Its position is its last name in hex, since a name need not be UTF-8."""
        path = request.fields["path"]
        after = bytes.fromhex(request.fields["after"])
        # Opening it for each page checks this user's right to read it.
        with closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            found = os.fstat(fd)
        version = path, found.st_dev, found.st_ino, found.st_ctime_ns
        if not after or version != self._version:
            self._names = sorted(os.listdir(os.fsencode(path)))
            self._version = version
        names = self._names
        start = bisect.bisect_right(names, after)
        end = start + request.fields["limit"]
        items = []
        for name in names[start:end]:
            with contextlib.suppress(FileNotFoundError):
                items.append(_describe(f"{path}/{os.fsdecode(name)}"))
        request.reply({"items": items, "next": names[end - 1].hex() if len(names) > end else None})


def mkdir(request: Request[FileCall, None]) -> None:
    path = request.fields["path"]
    os.makedirs(path, exist_ok=True)
    request.reply()


def remove(request: Request[RemovePath, None]) -> None:
    path = _without_last_slash(request.fields["path"])
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, "Name the folder itself to remove it", path)
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode) and not request.fields["recursive"]:
            os.rmdir(path)
        else:
            remove_tree(path)
    except OSError as error:
        error.filename = path
        raise
    request.reply()


def move(request: Request[MovePath, None]) -> None:
    """Rename an entry or, where that would cross mounts, copy and remove it."""
    path = _without_last_slash(request.fields["path"])
    destination = _without_last_slash(request.fields["destination"])
    try:
        os.rename(path, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            error.filename = f"{path} to {destination}"
            raise
        move_across_mounts(path, destination, _guarded_devices())
    request.reply()


def symlink(request: Request[LinkPath, None]) -> None:
    path = request.fields["path"]
    # A repeated request finds its own link, which is no error.
    if not (os.path.islink(path) and os.readlink(path) == request.fields["target"]):
        try:
            os.symlink(request.fields["target"], path)
        except OSError as error:
            error.filename = path
            raise
    request.reply()


def _open_client_socket(fd: int, mode: str) -> io.FileIO:
    """Wrap the client's socket, which the daemon has handed over, as a blocking file."""
    os.set_blocking(fd, True)
    return io.FileIO(fd, mode)


def upload(request: Request[FileCall, None]) -> None:
    """Write the file or tree that the client streams."""
    path = request.fields["path"]
    with io.BufferedReader(_open_client_socket(request.fds[0], "r"), BUFFER_BYTES) as stream:
        target = os.path.realpath(path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        Receiver(stream, lambda _: None).receive(os.fsencode(target))
    request.reply()


def write_stream(request: Request[WriteContent, None]) -> None:
    """Write or append the content that the client streams to one file."""
    with io.BufferedReader(_open_client_socket(request.fds[0], "r"), BUFFER_BYTES) as stream:
        if records.read_record(stream)[0] != records.FILE:
            raise records.BrokenStream("the stream must hold one file")
        _write(request.fields, records.read_content(stream, lambda _: None), None)
    request.reply()


def download(request: Request[FileCall, None]) -> None:
    """Stream a file or tree to the client."""
    path = request.fields["path"]
    with io.BufferedWriter(_open_client_socket(request.fds[0], "w"), BUFFER_BYTES) as stream:
        Sender(stream, lambda _: None, _guarded_devices()).send(os.fsencode(path))
    request.reply()
