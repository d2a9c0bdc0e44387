"""A sandbox backend for LangChain's Deep Agents."""

import copy
import functools
import json
from collections.abc import Callable
from typing import Any, cast

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .._exit_status import CANNOT_RUN
from .._transport.io import drive
from ..blocking import Capsule
from ..wire.base import MIB
from ..wire.errors import FileError, InvalidParams
from .common import MOST_INLINE, combined, execute

ERRORS = {
    "ENOENT": "file_not_found",
    "EACCES": "permission_denied",
    "EROFS": "permission_denied",
    "EISDIR": "is_directory",
}
INVALID_PATH = "invalid_path"
MOST_FOR_A_TOOL = 64 * MIB
# The file tools take this as their failure.
TOO_MUCH = json.dumps({"error": f"the result is over {MOST_FOR_A_TOOL} bytes; ask for less"})


def _error_name(error: FileError | InvalidParams) -> str:
    return ERRORS.get(error.errno or "", str(error)) if isinstance(error, FileError) else INVALID_PATH


def _uncut[Tool: Callable[..., Any]](tool: Tool) -> Tool:
    """Lift the output limit for a file tool, which parses what `execute` gives and would take a part for the whole."""

    @functools.wraps(tool)
    def call(self: CapsuleSandbox, *arguments: Any, **options: Any) -> Any:
        whole = copy.copy(self)
        whole._limit = MOST_FOR_A_TOOL
        return tool(whole, *arguments, **options)

    return cast(Tool, call)


class CapsuleSandbox(BaseSandbox):
    """Gives an agent a capsule, which the caller starts and ends. The agent's file tools need `python3` in it."""

    def __init__(self, capsule: Capsule, *, timeout: float = 600, max_output_bytes: int = MOST_INLINE) -> None:
        self.capsule = capsule
        self._timeout = timeout
        self._limit = min(max_output_bytes, MOST_INLINE)

    ls = _uncut(BaseSandbox.ls)
    als = _uncut(BaseSandbox.als)
    read = _uncut(BaseSandbox.read)
    aread = _uncut(BaseSandbox.aread)
    edit = _uncut(BaseSandbox.edit)
    aedit = _uncut(BaseSandbox.aedit)
    grep = _uncut(BaseSandbox.grep)
    agrep = _uncut(BaseSandbox.agrep)
    glob = _uncut(BaseSandbox.glob)
    aglob = _uncut(BaseSandbox.aglob)

    @property
    def id(self) -> str:
        """The capsule's id."""
        return self.capsule.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run shell text, and return the end of its output with its exit status."""
        seconds = self._timeout if timeout is None else timeout
        capsule = self.capsule.inner
        try:
            status, result = drive(execute(capsule, command, seconds, retain=min(self._limit, MOST_INLINE)))
        except InvalidParams as error:
            return ExecuteResponse(str(error), CANNOT_RUN)
        if result.byte_count > self._limit == MOST_FOR_A_TOOL:
            return ExecuteResponse(TOO_MUCH, CANNOT_RUN)
        output = drive(combined(capsule, result, self._limit))
        note = f"\n[stopped after {seconds} seconds]" if result.timed_out else ""
        return ExecuteResponse(output + note, status, truncated=result.byte_count > self._limit)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write files at absolute paths, and report the outcome of each."""
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read files at absolute paths, and report the content or error of each."""
        return list(map(self._download, paths))

    def _upload(self, path: str, data: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, INVALID_PATH)
        try:
            self.capsule.write_file(path, data)
        except (FileError, InvalidParams) as error:
            return FileUploadResponse(path, _error_name(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error=INVALID_PATH)
        try:
            return FileDownloadResponse(path, self.capsule.read_file(path))
        except (FileError, InvalidParams) as error:
            return FileDownloadResponse(path, error=_error_name(error))
