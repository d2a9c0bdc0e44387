"""Finishing layers and putting them in the store. Runs in a helper, with the launcher's privileges."""

import concurrent.futures
import contextlib
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import Container

from capsule_client.trees.holes import blocks_of, data_runs

from ....link.failures import Failure
from ....link.layer_messages import (
    UNLISTED,
    FindImageUser,
    MakeRuntimeLayer,
    MarkFolders,
    OnScratch,
    Publish,
    RestoreFolders,
)
from ....link.layer_names import layer_name
from ....link.state_paths import LAYERS, layer_folder
from ....linux import account_files
from ....linux.descriptors import closing
from ....linux.idmap import IdMap
from ....linux.libc import check, libc
from ....linux.paths import FOLDER, openat2
from ... import accounts
from ...serving import Request
from ..common.stacks import Folder
from .generated import BASE_FILES, BASE_FOLDERS, Plan, write_plan
from .lookup import locate, open_image, read_file


def mark_folders(request: Request[MarkFolders, None], prefix: str) -> None:
    """Set the overlay attributes that the unpacker asked for, and had no right to set."""
    scratch = layer_folder(request.fields["scratch"])
    with open(f"{scratch}/{UNLISTED}", "w") as file:
        file.writelines(f"{path}\n" for path, mark in request.fields["marks"] if mark == UNLISTED)
    with closing(os.open(f"{scratch}/root", FOLDER)) as root:
        for path, mark in (each for each in request.fields["marks"] if each[1] != UNLISTED):
            if (path, mark) == (b"/".hex(), "opaque"):
                # The kernel ignores the mark on a layer's top, so the layers beneath are left out instead.
                os.mknod(f"{scratch}/opaque")
                continue
            with closing(openat2(os.fsdecode(bytes.fromhex(path)), FOLDER, root=root, links=False)) as fd:
                os.setxattr(fd, f"{prefix}{mark}", b"y" if mark == "opaque" else b"")
    request.reply()


def find_user(request: Request[FindImageUser, tuple[str, int]], prefix: str) -> None:
    """Reply with an image's user as a capsule should name it, and its uid."""
    user = request.fields["user"]
    with contextlib.ExitStack() as stack:
        top = open_image(request.fields["layers"], prefix, stack)
        passwd, group = (
            account_files.parse_rows(read_file(top, path).encode()) for path in ("etc/passwd", "etc/group")
        )
    try:
        account = accounts.resolve(user, passwd, group)
    except Failure:
        # A start can still name another user.
        request.reply((user, 0))
        return
    # As under Docker, a uid with no entry has group 0.
    unknown = ":" not in user and account.uid and account.name == str(account.uid)
    request.reply((f"{user}:0" if unknown else user, account.uid))


def _keep_folder(plan: Plan, path: str, found: os.stat_result, ids: IdMap) -> None:
    plan.folder(path, stat.S_IMODE(found.st_mode), ids.inside(found.st_uid), ids.inside(found.st_gid))


def _write_over(plan: Plan, top: Folder, fields: RestoreFolders, settled: Container[str]) -> str:
    """Write a planned layer, and return its name. Its folders take the owners and modes of those they cover."""
    ids = IdMap(fields["ids"])
    for path, item in list(plan.items.items()):
        with contextlib.ExitStack() as stack:
            place = locate(top, path, stack)
            is_covering = stat.S_ISDIR(item.mode) and place.node and place.node.is_folder and place.path == path
            if is_covering and place.node and path not in settled:
                _keep_folder(plan, path, place.node.stat, ids)
    scratch = layer_folder(fields["scratch"])
    os.mkdir(scratch)
    write_plan(plan, f"{scratch}/root", ids)
    return layer_name([fields["ids"], sorted(plan.items.items())])


def restore_folders(request: Request[RestoreFolders, str | None], prefix: str) -> None:
    """Write a layer that gives each unlisted folder the owner and mode that it has in the last layer that lists it."""
    unlisted = {}
    for name in request.fields["layers"]:
        with open(f"{layer_folder(name)}/{UNLISTED}") as file:
            unlisted[name] = {os.fsdecode(bytes.fromhex(line)) for line in file}
    plan, restored = Plan(), set()
    with contextlib.ExitStack() as outer:
        top = open_image(request.fields["layers"], prefix, outer)
        for path in sorted(set().union(*unlisted.values())):
            with contextlib.ExitStack() as stack:
                parent = locate(top, os.path.dirname(path), stack)
                nodes = parent.folder.nodes(os.path.basename(path)) if parent.path == path.rpartition("/")[0] else ()
                folders = list(itertools.takewhile(lambda node: node.is_folder, nodes))
            listed = next((node.stat for node in folders if path not in unlisted[node.layer.name]), None)
            if listed and _attributes(listed) != _attributes(folders[0].stat):
                _keep_folder(plan, path, listed, IdMap(request.fields["ids"]))
                restored.add(path)
        request.reply(_write_over(plan, top, request.fields, restored) if restored else None)


def _attributes(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_mode, found.st_uid, found.st_gid


def make_runtime_layer(request: Request[MakeRuntimeLayer, str], prefix: str) -> None:
    """Write the layer that a capsule needs on top of any image, and reply with its name."""
    plan = Plan()
    for path in BASE_FOLDERS:
        plan.folder(path)
    with contextlib.ExitStack() as stack:
        top = open_image(request.fields["layers"], prefix, stack)
        if top.get("tmp") is None:
            plan.folder("/tmp", 0o1777)
        for place in (locate(top, path, stack) for path in request.fields["volumes"]):
            if place.path and place.node is None and place.path not in plan.items:
                plan.folder(place.path)
        # A folder of ours would cover an `/etc` that is a link.
        etc = locate(top, "etc", stack).path
        for path, text in BASE_FILES.items():
            plan.file(etc + path.removeprefix("/etc"), text.encode())
        request.reply(_write_over(plan, top, request.fields, BASE_FOLDERS))


def _hash_folder(fd: int, digest: hashlib._Hash, inodes: dict[int, int]) -> int:
    """Add a tree's entries, attributes and content to a hash, and return the size of its data."""
    size = 0
    for name in sorted(os.listdir(fd)):
        found = os.lstat(name, dir_fd=fd)
        kind = stat.S_IFMT(found.st_mode)
        link = inodes.setdefault(found.st_ino, len(inodes))
        times = None if kind == stat.S_IFCHR else found.st_mtime_ns
        target = os.readlink(name, dir_fd=fd) if kind == stat.S_IFLNK else None
        digest.update(ascii((name, found.st_mode, found.st_uid, found.st_gid, times, link, target)).encode())
        if kind in (stat.S_IFREG, stat.S_IFDIR):
            with closing(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=fd)) as child:
                digest.update(ascii([(key, os.getxattr(child, key)) for key in sorted(os.listxattr(child))]).encode())
                if kind == stat.S_IFDIR:
                    size += _hash_folder(child, digest, inodes)
                else:
                    size += _hash_file(child, found, digest)
    digest.update(b"end")
    return size


def _hash_file(fd: int, found: os.stat_result, digest: hashlib._Hash) -> int:
    """Add a file's content to a hash, and return its size without its holes."""
    runs = list(data_runs(fd, found))
    digest.update(ascii((found.st_size, runs)).encode())
    for offset, length in blocks_of(runs):
        digest.update(os.pread(fd, length, offset))
    return sum(end - start for start, end in runs)


def _sync() -> None:
    """Write out all that is pending on the filesystem of the layers."""
    with closing(os.open(LAYERS, FOLDER)) as fd:
        check(libc.syncfs(fd), "syncfs")


def measure(request: Request[OnScratch, tuple[str, int]]) -> None:
    """Hash a layer while the disk is synced, and reply with its digest and size."""
    scratch = layer_folder(request.fields["scratch"])
    digest = hashlib.sha256()
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        closing(os.open(scratch, FOLDER)) as fd,
    ):
        syncing = pool.submit(_sync)
        size = _hash_folder(fd, digest, {})
        syncing.result()
    request.reply((f"sha256:{digest.hexdigest()}", size))


def publish(request: Request[Publish, None]) -> None:
    """Give layers their final names. A layer is whole on the disk before that, so a name always has its content."""
    if request.fields["sync"]:
        _sync()
    for scratch, name in request.fields["names"].items():
        try:
            os.rename(layer_folder(scratch), layer_folder(name))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    with closing(os.open(LAYERS, FOLDER)) as fd:
        os.fsync(fd)
    request.reply()
