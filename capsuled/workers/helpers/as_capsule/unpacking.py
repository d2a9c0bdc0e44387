"""Unpacking one layer from a tar. The helper becomes a capsule's root, shut in the layer's folder, for good.

So no member can land outside, whatever its name and whatever links came before it.
"""

import contextlib
import io
import os
import stat
import tarfile
from typing import Self

from capsule_client.trees.removal import remove_tree

from ....link.failures import FULL, Failure, printable
from ....link.layer_messages import UNLISTED, UnpackLayer
from ....link.state_paths import layer_folder
from ....linux import process
from ....linux.descriptors import closing
from ....linux.idmap import NOBODY, IdMap, open_user_namespace
from ...identity import Identities
from ...sealing import forbid_imports
from ...serving import Request

BLOCK = 1024 * 1024
LARGEST_HEADER = 16 * 1024 * 1024
WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
CHECK_SPACE_EVERY = 16 * 1024 * 1024
XATTR = "SCHILY.xattr."
KEPT_ATTRIBUTES = ("security.capability", "system.posix_acl_access", "system.posix_acl_default")


def _damaged(why: object) -> Failure:
    """Return the failure for a tar that cannot be read."""
    return Failure(f"cannot import the source: it is not a whole tar archive ({why})", "invalid")


def _absolute(name: str) -> str:
    return os.path.normpath("/" + name.lstrip("/"))


class ForwardReader(io.BufferedReader):
    """A pipe that `tarfile` takes for a file, since its own stream mode is several times slower."""

    position = 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= LARGEST_HEADER:
            raise _damaged("a header is absurdly large")
        data = super().read(size)
        self.position += len(data)
        return data

    def tell(self) -> int:
        return self.position

    def seek(self, target: int, _whence: int = 0) -> int:
        while self.position < target and self.read(min(BLOCK, target - self.position)):
            pass
        return self.position


class Member(tarfile.TarInfo):
    """A tar member whose header raises if it is damaged. `tarfile` would take that for the end of the archive."""

    needs_closing_blocks = True

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            if kind == "EOFHeaderError" or (
                kind in ("EmptyHeaderError", "TruncatedHeaderError") and not cls.needs_closing_blocks
            ):
                raise
            raise _damaged("it ends early" if kind == "EmptyHeaderError" else error) from None


class VouchedMember(Member):
    """A member of a tar that a digest will show to be whole. Some tools write those with no closing blocks."""

    needs_closing_blocks = False


class Unpacker:
    """Writes a tar's members beneath `/`, which is the layer's folder, and turns its whiteouts into an overlay's."""

    def __init__(self, stream: ForwardReader, ids: IdMap, floor: tuple[int, int], *, vouched: bool) -> None:
        """`floor` is the bytes and the inodes that must stay free."""
        self._stream = stream
        self._ids = ids
        self._floor = floor
        self._member_type = VouchedMember if vouched else Member
        self._folders: dict[str, tarfile.TarInfo] = {}
        self._whiteouts: list[str] = []
        self._devices: set[str] = set()
        # The folders that were made for the sake of a member within them.
        self._implied: set[str] = set()
        self._since_check = CHECK_SPACE_EVERY

    def unpack(self) -> list[tuple[str, str]]:
        """Unpack all members, and return the overlay attributes to set, which only the launcher's root can do.

        Each is a pair of a folder's path in hex and the attribute's name, or `UNLISTED`.
        """
        if self._stream.peek(1) or self._member_type.needs_closing_blocks:
            self._archive = tarfile.TarFile(fileobj=self._stream, tarinfo=self._member_type)
            while member := self._archive.next():
                self._archive.members.clear()  # type: ignore[attr-defined]
                self._add(member)
        while self._stream.read(BLOCK):
            pass
        marks = {mark for path in self._whiteouts if (mark := self._white_out(path))}
        # Making a folder's entries changes its time, and its mode may forbid them.
        for path, entry in self._folders.items():
            if stat.S_ISDIR(os.lstat(path).st_mode if os.path.lexists(path) else 0):
                self._set_attributes(path, entry)
        listed = set(map(os.path.realpath, self._folders))
        return [*marks, *((os.fsencode(path).hex(), UNLISTED) for path in self._implied - listed)]

    def _add(self, member: tarfile.TarInfo) -> None:
        """Unpack one member. Devices are dropped, and whiteouts are put off until the end."""
        path = _absolute(member.name)
        self._check_space(4096)
        if "/.wh." in path:
            self._whiteouts.append(path)
        elif member.ischr() or member.isblk() or (member.islnk() and _absolute(member.linkname) in self._devices):
            self._devices.add(path)
        elif path != "/":
            self._devices.discard(path)
            try:
                self._create_or_replace(path, member)
            except OSError as error:
                kind = "limitExceeded" if error.errno in FULL else "invalid"
                raise Failure(f"cannot unpack {printable(member.name)}: {error.strerror}", kind) from error

    def _create_or_replace(self, path: str, member: tarfile.TarInfo) -> None:
        """Create a member, making missing folders above it and removing an earlier member of its name."""
        try:
            self._create(path, member)
        except FileNotFoundError:
            self._imply(os.path.realpath(os.path.dirname(path)))
            self._create(path, member)
        except FileExistsError:
            is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
            if is_folder and member.isdir():
                self._folders[path] = member
            elif not (member.islnk() and _absolute(member.linkname) == path):
                remove_tree(path)
                self._create(path, member)

    def _imply(self, folder: str) -> None:
        """Make a folder that the tar has not listed, and those above it."""
        if not os.path.isdir(folder):
            self._imply(os.path.dirname(folder))
            os.mkdir(folder, 0o755)
            self._implied.add(folder)

    def _create(self, path: str, member: tarfile.TarInfo) -> None:
        if member.isdir():
            os.mkdir(path, 0o755)
            self._folders[path] = member
        elif member.islnk():
            if not os.path.lexists("/" + member.linkname):
                names = f"{member.name}: it is a hard link to {member.linkname}"
                raise Failure(f"cannot unpack {printable(names)}, which is not before it in the same layer", "invalid")
            os.link("/" + member.linkname, path, follow_symlinks=False)
        elif member.issym() or member.isfifo():
            if member.issym():
                os.symlink(member.linkname, path)
            else:
                os.mkfifo(path)
            self._set_attributes(path, member)
        else:
            with closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
                self._write(fd, member)
                self._set_attributes(fd, member)

    def _write(self, fd: int, member: tarfile.TarInfo) -> None:
        """Copy a member's content from the stream into a file, keeping its holes."""
        runs: list[tuple[int, int]] = member.sparse or [(0, member.size)]  # type: ignore[assignment]
        for offset, length in runs:
            for start in range(offset, offset + length, BLOCK):
                wanted = min(BLOCK, offset + length - start)
                data = self._stream.read(wanted)
                if len(data) < wanted:
                    raise _damaged(f"it ends within {printable(member.name)}")
                self._check_space(wanted)
                if os.pwrite(fd, data, start) < wanted:
                    raise Failure("the disk is full", "limitExceeded")
        if member.sparse is not None:
            os.ftruncate(fd, member.size)
        self._stream.seek(self._archive.offset)
        if not self._member_type.needs_closing_blocks:
            self._archive.offset = self._stream.position

    def _check_space(self, count: int) -> None:
        """Count bytes that are about to be written, and now and then check that enough of the disk is free."""
        self._since_check += count
        if self._since_check >= CHECK_SPACE_EVERY:
            self._since_check = 0
            disk = os.statvfs("/")
            if disk.f_bavail * disk.f_frsize < self._floor[0] or disk.f_favail < self._floor[1]:
                raise Failure("the image does not fit above the floor of free disk; free some space", "limitExceeded")

    def _set_attributes(self, target: int | str, member: tarfile.TarInfo) -> None:
        """Give an entry its member's owner, mode and time, and those extended attributes that are safe."""
        follow = isinstance(target, int)
        if not self._ids.single and (member.uid or member.gid):
            uid, gid = (id if id in self._ids else NOBODY for id in (member.uid, member.gid))
            os.chown(target, uid, gid, follow_symlinks=follow)
        if not member.issym():
            os.chmod(target, member.mode & 0o7777)
            for key, value in member.pax_headers.items():
                name = key.removeprefix(XATTR)
                if name in KEPT_ATTRIBUTES or (name.startswith("user.") and not name.startswith("user.overlay.")):
                    with contextlib.suppress(OSError):
                        os.setxattr(target, name, os.fsencode(value))
        with contextlib.suppress(OverflowError, ValueError):
            os.utime(target, (member.mtime, member.mtime), follow_symlinks=follow)

    def _white_out(self, path: str) -> tuple[str, str] | None:
        """Turn a `.wh.` member into an overlay's whiteout, and return the attribute that a folder then needs.

        A whiteout hides what lower layers have, never what its own layer has.
        """
        parent, name = os.path.split(path)
        if (
            "/.wh." in parent
            or name.removeprefix(WHITEOUT) in ("", ".", "..")
            or (name != OPAQUE and name.startswith(".wh..wh."))
        ):
            return None
        parent = os.path.realpath(parent)
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            self._imply(parent)
            hidden = parent if name == OPAQUE else os.path.join(parent, name.removeprefix(WHITEOUT))
            if os.path.isdir(hidden) and not os.path.islink(hidden):
                return os.fsencode(hidden).hex(), "opaque"
            os.mknod(hidden, stat.S_IFCHR, 0)
            # Without this, a folder that no lower layer has would list its whiteouts.
            return os.fsencode(parent).hex(), "origin"
        return None


def unpack(request: Request[UnpackLayer, list[tuple[str, str]]]) -> None:
    """Confine this process to a new layer's folder, and unpack the tar from the request's pipe there."""
    ids = IdMap(request.fields["ids"])
    root = f"{layer_folder(request.fields['scratch'])}/root"
    os.makedirs(root)
    os.chown(root, ids.outside(0), ids.outside(0))
    namespace = open_user_namespace(ids, ids)
    os.chdir(root)
    forbid_imports()
    process.setns(namespace, process.CLONE_NEWUSER)
    process.close_all_but(request.link.socket.fileno(), *request.fds)
    Identities(ids).assume_root()
    process.die_with_parent()
    os.chroot(".")
    with ForwardReader(io.FileIO(request.fds[0]), BLOCK) as stream:
        try:
            marks = Unpacker(stream, ids, request.fields["floor"], vouched=request.fields["vouched"]).unpack()
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise _damaged(error) from error
    tops = set(os.listdir("/"))
    if not request.fields["vouched"] and tops & {"manifest.json", "oci-layout"} and not tops & {"bin", "usr"}:
        prefix = "docker-archive" if "manifest.json" in tops else "oci-archive"
        raise Failure(f"`source` is an archive of an image, not of a root; write {prefix}: before its path", "invalid")
    request.reply(marks)
