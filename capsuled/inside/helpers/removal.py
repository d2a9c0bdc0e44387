"""Deleting folders of the state directory, whatever a capsule made in them."""

import contextlib
import os

from ..link import Request
from ..linux.paths import FOLDER


def _empty_files(fd: int) -> list[str]:
    """Remove all but the folders, and name those."""
    with os.scandir(fd) as entries:
        kinds = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for name, is_folder in kinds:
        if not is_folder:
            os.unlink(name, dir_fd=fd)
    return [name for name, is_folder in kinds if is_folder]


def remove_tree(path: str, dir_fd: int | None = None) -> None:
    """Holds one descriptor and does not recurse, so that no depth is too great, as it is for `shutil.rmtree`."""
    fd = os.open(path, FOLDER, dir_fd=dir_fd)
    try:
        levels = [(_empty_files(fd), os.fstat(fd))]
        while levels[-1][0] or len(levels) > 1:
            descending = bool(levels[-1][0])
            following = os.open(levels[-1][0][-1] if descending else "..", FOLDER, dir_fd=fd)
            os.close(fd)
            fd = following
            if descending:
                levels.append((_empty_files(fd), os.fstat(fd)))
                continue
            levels.pop()
            if not os.path.samestat(levels[-1][1], os.fstat(fd)):
                raise OSError(f"{path}: a folder was moved while it was being removed")
            os.rmdir(levels[-1][0].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(path, dir_fd=dir_fd)


def remove(request: Request) -> None:
    for path in request["paths"]:
        with contextlib.suppress(FileNotFoundError):
            remove_tree(path)
    request.reply()
