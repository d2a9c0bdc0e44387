"""The exception for a request that a worker refuses, and ways to put any error into text."""

import errno
import os

FULL = (errno.ENOSPC, errno.EDQUOT)


class Failure(Exception):
    """A request that was not carried out, for a reason that its caller should read."""

    def __init__(
        self, message: str, kind: str | None = None, errno: int | None = None, field: str | None = None
    ) -> None:
        """`kind` is one of the protocol's, or `invalid`. `field` names the parameter that the caller should change."""
        super().__init__(message)
        self.kind = kind
        self.errno = errno
        self.field = field


def explain(error: BaseException) -> str:
    """Describe an error in one line, for a message to the caller."""
    if not isinstance(error, OSError) or error.strerror is None:
        return str(error) if isinstance(error, Failure | OSError) else repr(error)
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror


def printable(text: str) -> str:
    """Replace the bytes of a file name that are not UTF-8, which JSON cannot carry."""
    return os.fsencode(text).decode(errors="replace")


def errno_name(error: BaseException) -> str | None:
    """Return the symbol of an error's number, such as `ENOENT`, if it has one."""
    return errno.errorcode.get(getattr(error, "errno", None) or 0)
