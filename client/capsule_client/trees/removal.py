"""Deleting a tree of any depth."""

import os
import stat

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _empty_files(fd: int, force: bool) -> list[str]:
    """Remove all that a folder holds but its subfolders, and return their names."""
    if force:
        os.fchmod(fd, 0o700)
    with os.scandir(fd) as entries:
        kinds = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for name, is_folder in kinds:
        if not is_folder:
            os.unlink(name, dir_fd=fd)
    return [name for name, is_folder in kinds if is_folder]


def remove_tree(path: str | bytes, dir_fd: int | None = None, *, force: bool = False) -> None:
    """Remove a file, or a folder with all that it holds; with `force`, also read-only folders of one's own.

    It holds one descriptor and does not recurse, so no depth is too great, as it is for `shutil.rmtree`.
    """
    if not stat.S_ISDIR(os.lstat(path, dir_fd=dir_fd).st_mode):
        os.unlink(path, dir_fd=dir_fd)
        return
    fd = os.open(path, FOLDER, dir_fd=dir_fd)
    try:
        levels = [(_empty_files(fd, force), os.fstat(fd))]
        while levels[-1][0] or len(levels) > 1:
            descending = bool(levels[-1][0])
            following = os.open(levels[-1][0][-1] if descending else "..", FOLDER, dir_fd=fd)
            os.close(fd)
            fd = following
            if descending:
                levels.append((_empty_files(fd, force), os.fstat(fd)))
                continue
            levels.pop()
            if not os.path.samestat(levels[-1][1], os.fstat(fd)):
                raise OSError(f"{os.fsdecode(path)}: a folder was moved while it was being removed")
            os.rmdir(levels[-1][0].pop(), dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(path, dir_fd=dir_fd)
