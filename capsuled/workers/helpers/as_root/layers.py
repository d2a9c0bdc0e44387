"""Finishing layers and putting them in the store. Runs in a helper, with the launcher's privileges."""

import concurrent.futures
import contextlib
import errno
import hashlib
import os
import stat

from capsule_client.trees.holes import blocks_of, data_runs

from ....link.failures import Failure
from ....link.helper_messages import FindImageUser, MakeRuntimeLayer, MarkFolders, OnScratch, Publish
from ....link.layer_names import layer_name
from ....link.state_paths import LAYERS, layer_folder
from ....linux import account_files
from ....linux.descriptors import closing
from ....linux.idmap import IdMap
from ....linux.libc import check, libc
from ....linux.paths import FOLDER, openat2
from ... import accounts
from ...serving import Request
from .generated import BASE_FILES, BASE_FOLDERS, Plan, write_plan
from .lookup import locate, open_image, read_file


def mark_folders(request: Request[MarkFolders, None], prefix: str) -> None:
    """Set the overlay attributes that the unpacker asked for, and had no right to set."""
    scratch = layer_folder(request.fields["scratch"])
    with closing(os.open(f"{scratch}/root", FOLDER)) as root:
        for path, mark in request.fields["marks"]:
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


def make_runtime_layer(request: Request[MakeRuntimeLayer, str], prefix: str) -> None:
    """Write the layer that a capsule needs on top of any image, and reply with its name."""
    plan = Plan()
    for path in BASE_FOLDERS:
        plan.folder(path)
    with contextlib.ExitStack() as stack:
        top = open_image(request.fields["layers"], prefix, stack)
        # A folder of ours would cover an `/etc` that is a link.
        etc = locate(top, "etc", stack).path
        for path, text in BASE_FILES.items():
            plan.file(etc + path.removeprefix("/etc"), text.encode())
        if top.get("tmp") is None:
            plan.folder("/tmp", 0o1777)
    scratch = layer_folder(request.fields["scratch"])
    os.mkdir(scratch)
    write_plan(plan, f"{scratch}/root", IdMap(request.fields["ids"]))
    request.reply(layer_name([request.fields["ids"], sorted(plan.items.items())]))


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
