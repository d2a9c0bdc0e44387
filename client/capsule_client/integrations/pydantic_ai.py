"""A workspace backend for Pydantic AI."""

import contextlib
import math
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Unpack

import anyio
from pydantic_ai import workspaces
from pydantic_ai.workspaces import CommandResult, FileEntry, WorkspaceCommand, WorkspaceRef

from ..capsule import AsyncCapsule
from ..client import AsyncClient
from ..options import Path, StartOptions
from ..wire.base import MIB
from ..wire.errors import CapsuleEnded, NotFound
from .common import MOST_INLINE, builtin_errors, execute, streams

PROVIDER = "capsuled"
OUTPUT_LIMIT = 64 * MIB


class CapsuleBackend:
    """Starts a capsule on first use, or attaches to the one that `ref` names. Only `destroy` ends it."""

    def __init__(
        self, ref: WorkspaceRef | None = None, *, address: Path | None = None, **options: Unpack[StartOptions]
    ) -> None:
        if ref and ref.provider != PROVIDER:
            raise ValueError(f"the reference is to a workspace of {ref.provider}, not of {PROVIDER}")
        self._client = AsyncClient(address)
        self._ref = ref
        self._options = options
        self._starting = anyio.Lock()
        self._directory: str | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        """The reference to attach with later, or None until the capsule has started."""
        return self._ref

    async def capsule(self) -> AsyncCapsule:
        """Return the capsule, starting it if need be, for snapshots, diffs and all else that a workspace lacks."""
        if self._ref is None:
            async with self._starting:
                with anyio.CancelScope(shield=True):
                    await self._start_once()
        assert self._ref is not None
        return self._client.capsule(self._ref.id)

    async def _start_once(self) -> None:
        """Start the capsule, unless another task did while this one waited for the lock."""
        if self._ref is None:
            started = await self._client.start(**self._options)
            self._ref = WorkspaceRef(provider=PROVIDER, id=started.id)

    async def destroy(self) -> None:
        """Delete the capsule and close the connections."""
        async with self._starting:
            if self._ref:
                with contextlib.suppress(NotFound):
                    await self._client.capsule(self._ref.id).delete()
        self.close()

    def close(self) -> None:
        """Close the connections, and leave the capsule running."""
        self._client.close()

    @contextlib.asynccontextmanager
    async def _using(self, path: str = "") -> AsyncIterator[AsyncCapsule]:
        """Yield the capsule, and turn the client's errors in the block into those that Pydantic AI expects."""
        capsule = await self.capsule()
        try:
            with builtin_errors(path):
                yield capsule
        except (NotFound, CapsuleEnded) as error:
            raise workspaces.WorkspaceUnavailableError(str(error)) from error

    async def working_dir(self) -> str:
        """Return the capsule's directory, with links resolved."""
        async with self._using() as capsule:
            if self._directory is None:
                if (status := (await capsule.get()).status) != "Running":
                    raise CapsuleEnded(f"capsule {capsule.id} is {status}")
                self._directory = (await capsule.stat(".")).real_path
        return self._directory

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a command in the capsule's directory."""
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a command in `cwd`, and return its exit status and output."""
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive finite number or None")
        async with self._using() as capsule:
            status, result = await execute(
                capsule,
                command,
                timeout,
                directory=cwd,
                variables=env or {},
                retain=MOST_INLINE,
                output_limit_bytes=OUTPUT_LIMIT,
            )
            stdout, stderr = await streams(capsule, result, OUTPUT_LIMIT)
        if result.timed_out:
            raise workspaces.WorkspaceTimeoutError(f"it was stopped after {timeout} s", stdout=stdout, stderr=stderr)
        if result.status == "killed" and result.byte_count == OUTPUT_LIMIT:
            message = f"its output passed {OUTPUT_LIMIT} bytes"
            raise workspaces.WorkspaceOutputLimitError(message, limit=OUTPUT_LIMIT, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=status, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        """Return a file's content."""
        async with self._using(path) as capsule:
            return await capsule.read_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        """Write a file, making its folders if need be."""
        async with self._using(path) as capsule:
            await capsule.write_file(path, data)

    async def stat(self, path: str) -> FileEntry:
        """Describe a path, following links."""
        async with self._using(path) as capsule:
            found = await capsule.stat(path)
            if found.kind == "symlink":
                found = await capsule.stat(found.real_path)
        return _entry(path, found.kind, found.size)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        """List a folder, describing each link by what it leads to."""
        async with self._using(path) as capsule:
            listed = await capsule.list_files(path)
        entries = [_entry(posixpath.join(path, found.name), found.kind, found.size) for found in listed]
        for index in (index for index, found in enumerate(listed) if found.kind == "symlink"):
            with contextlib.suppress(OSError):
                entries[index] = await self.stat(entries[index].path)
        return entries

    async def make_dir(self, path: str) -> None:
        """Make a folder and its parents."""
        async with self._using(path) as capsule:
            await capsule.mkdir(path)

    async def remove(self, path: str) -> None:
        """Remove a file or tree, unless it holds the working directory."""
        directory = await self.working_dir()
        async with self._using(path) as capsule:
            found = await capsule.stat(path)
            if found.kind == "directory" and posixpath.commonpath([found.real_path, directory]) == found.real_path:
                raise ValueError(f"{path} holds the working directory")
            await capsule.remove(path, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        """Move a file or folder, making the destination's parents."""
        async with self._using(src) as capsule:
            await capsule.stat(src)
            await capsule.mkdir(posixpath.dirname(dst) or ".")
            await capsule.move(src, dst)

    async def exists(self, path: str) -> bool:
        """Say whether a path leads to anything."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(await self.stat(path))
        return False

    async def realpath(self, path: str) -> str:
        """Resolve the links in a path, whose last parts need not exist."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            async with self._using(path) as capsule:
                return (await capsule.stat(path)).real_path
        parent, name = posixpath.split(path.rstrip("/"))
        joined = posixpath.normpath(posixpath.join(await self.realpath(parent or "."), name))
        return joined if joined == path else await self.realpath(joined)


def _entry(path: str, kind: str, size: int) -> FileEntry:
    return FileEntry(
        name=posixpath.basename(path), path=path, is_dir=kind == "directory", size=size if kind == "file" else None
    )
