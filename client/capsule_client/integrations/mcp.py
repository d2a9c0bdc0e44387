"""An MCP server for one capsule. No tool can widen its mounts, network or secrets, or act as root."""

import binascii
import codecs
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NamedTuple

import anyio
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from .._transport.requests import new_id
from ..capsule import AsyncCapsule
from ..client import AsyncClient
from ..command import AsyncCommand
from ..wire.checkpoints import RunCode
from ..wire.commands import Read, Wait
from ..wire.errors import CapsuleError
from ..wire.files import ReadFile
from ..wire.refusals import explain_problems
from ..wire.results import RunResult
from .common import MOST_INLINE, combined, execute

INSTRUCTIONS = "A private Linux sandbox. Files, and processes in the background, last from one call to the next."
Offset = Annotated[int, Field(ge=0, description="The byte to start at, as an earlier answer gave it.")]
Skip = Annotated[int, Field(ge=0, description="How many entries to skip, as an earlier answer gave it.")]
Seconds = Annotated[float, Field(ge=0, le=86400)]


def _ending(result: RunResult) -> str:
    """Say in words how a command ended."""
    if result.status == "running":
        return "still running"
    if result.exit_code is not None:
        return f"exit code {result.exit_code}"
    if result.status == "completed":
        return f"ended by {result.signal}"
    return result.status.replace("_", " ")


def _page(data: bytes, offset: int, total: int, tool: str) -> str:
    """Decode a part of a file or output up to a whole character, and say how to get the rest."""
    text, used = codecs.utf_8_decode(data, "replace", offset + len(data) >= total)
    end = offset + used
    if end < total:
        text += f"\n[{total - end} more bytes: call {tool} with offset={end}]"
    return text


class Setting(NamedTuple):
    """How the tools act, beyond the capsule's own defaults."""

    # Keyword arguments for each command, such as its variables.
    options: Mapping[str, Any] = {}
    # Whether the host's changes are brought in before each call.
    syncs: bool = False


class Tools:
    """The tools that the model can call. It reads their docstrings."""

    def __init__(self, client: AsyncClient, capsule: AsyncCapsule, limit: int, setting: Setting) -> None:
        self._options = setting.options
        self._client = client
        self._capsule = capsule
        self._limit = max(16, limit)

    async def _own(self, command_id: str) -> AsyncCommand:
        """Return a command of this capsule. The model must not reach those of the caller's other capsules."""
        return self._capsule.command((await self._capsule.get_command(command_id, 0)).id)

    def _lines(self, lines: list[str], skip: int, tool: str) -> str:
        """Join as many lines as fit in one answer, and say how to get the rest."""
        shown: list[str] = []
        size = 0
        for line in lines[skip:]:
            size += len(line.encode()) + 1
            if shown and size > self._limit:
                return "\n".join([*shown, f"[more: call {tool} with skip={skip + len(shown)}]"])
            shown.append(line)
        return "\n".join(shown) or "[nothing]"

    async def _problems(self, seconds: float) -> str:
        """Name the connections that were refused or failed lately, so that the model can tell its user."""
        return "".join(f"[{line}]\n" for line in explain_problems(await self._capsule.connection_problems(seconds)))

    async def run(self, command: str, timeout_seconds: Seconds = 120, background: bool = False) -> str:
        """Run shell text and return its output and exit code. Each call is a new shell, in the working directory.

        A command that passes its timeout is stopped. For a server or a long job, set `background`, which has no
        timeout, and use `follow` and `stop` with the id that it returns.
        """
        if background:
            return f"[started: command_id={(await self._capsule.spawn(command, deadline_ms=0, **self._options)).id}]"
        begun = time.monotonic()
        _, result = await execute(
            self._capsule, command, timeout_seconds, retain=min(self._limit, MOST_INLINE), **self._options
        )
        skipped = result.byte_count - self._limit
        cut = ""
        if skipped > 0:
            cut = f"[the first {skipped} bytes are left out: call follow with command_id={result.command_id}]\n"
        text = await combined(self._capsule, result, self._limit)
        lines = text.removesuffix("\n") + "\n" if text else ""
        return f"{cut}{lines}{await self._problems(time.monotonic() - begun)}[{_ending(result)}]"

    async def follow(self, command_id: str, offset: Offset = 0, wait_seconds: Seconds = 0) -> str:
        """Read a command's output from an offset, after waiting up to `wait_seconds` for it to end."""
        id = (await self._own(command_id)).id
        result = await self._client.call(Wait(id, round(wait_seconds * 1000)))
        found = await self._client.call(Read(id, offset=offset, length=self._limit))
        hint = f"; later output starts at offset={found.total_bytes}" if result.status == "running" else ""
        problems = await self._problems(result.duration_ms / 1000)
        return f"{_page(found.data, offset, found.total_bytes, 'follow')}\n{problems}[{_ending(result)}{hint}]"

    async def stop(self, command_id: str) -> str:
        """Stop a background command and everything that it started."""
        return f"[{_ending(await (await self._own(command_id)).cancel())}]"

    async def read_file(self, path: str, offset: Offset = 0) -> str:
        """Read a text file. A relative path starts at the working directory."""
        found = await self._client.call(ReadFile(self._capsule.id, path, offset, self._limit))
        return _page(found.data, offset, found.total_bytes, "read_file")

    async def write_file(self, path: str, content: str, append: bool = False) -> str:
        """Write a text file, making its folders if need be."""
        await self._capsule.write_file(path, content, append=append)
        return f"[wrote {len(content.encode())} bytes]"

    async def list_files(self, path: str = ".", skip: Skip = 0) -> str:
        """List a folder: folders end with /, links show their target, files their size in bytes."""
        marks = {"directory": "{0.name}/", "symlink": "{0.name} -> {0.target}"}
        lines = [
            marks.get(each.kind, "{0.name} {0.size}").format(each) for each in await self._capsule.list_files(path)
        ]
        return self._lines(lines, skip, "list_files")

    async def diff(self, path: str = ".", skip: Skip = 0) -> str:
        """List the paths that were added, modified or deleted beneath a path since the sandbox started."""
        return self._lines([f"{each.change} {each.path}" for each in await self._capsule.diff(path)], skip, "diff")

    async def run_python(self, code: str, timeout_seconds: Seconds = 120) -> list[str | Image]:
        """Run Python code as in a notebook: variables last, and the last expression and any figures are shown."""
        result = await self._client.call(RunCode(self._capsule.id, code, math.ceil(timeout_seconds * 1000), new_id()))
        error = result.error and (result.error.traceback or f"{result.error.name}: {result.error.message}")
        texts = [
            result.stdout,
            result.stderr,
            *(each.get("text/plain") for each in result.displays),
            result.value,
            error,
        ]
        text = "\n".join(str(each).removesuffix("\n") for each in [*texts, "[timed out]" * result.timed_out] if each)
        cut = f"[only the last {self._limit} characters]\n" * (len(text) > self._limit)
        pictures = [
            Image(data=binascii.a2b_base64(each[f"image/{kind}"]), format=kind)
            for each in result.displays
            for kind in ("png", "jpeg")
            if f"image/{kind}" in each
        ]
        return [cut + text[-self._limit :] or "[no output]", *pictures]

    async def checkpoint(self, name: str) -> str:
        """Record the sandbox's files under a name, so that `restore` can go back to them. Processes go on."""
        return f"[recorded {(await self._capsule.checkpoint(name)).name}]"

    async def restore(self, name: str) -> str:
        """Put the files of a checkpoint back. This stops all processes, and Python's variables are lost."""
        await self._capsule.restore(name)
        return f"[restored {name}]"

    async def snapshot(self) -> str:
        """Save the sandbox's files as an image, from which its owner can start another. Mounts are left out."""
        return f"[saved as the image {(await self._capsule.snapshot(f'mcp-{new_id()[:8]}')).name}]"


def _explaining(tool: Callable[..., Awaitable[Any]], to_sync: AsyncCapsule | None) -> Callable[..., Awaitable[Any]]:
    """Wrap a tool so that the model is told of the client's errors. The capsule `to_sync` is synced first."""

    @functools.wraps(tool)
    async def call(**arguments: Any) -> Any:
        try:
            if to_sync:
                await to_sync.sync_changes(skip_ignored=True)
            return await tool(**arguments)
        except CapsuleError as error:
            raise ToolError(str(error)) from error

    return call


def build_server(client: AsyncClient, capsule_id: str, limit: int, setting: Setting | None = None) -> MCPServer[Any]:
    """Build the server for a capsule. `limit` is the most bytes of output in one answer."""
    server: MCPServer[Any] = MCPServer("capsuled", instructions=INSTRUCTIONS, log_level="WARNING")
    setting = setting or Setting()
    capsule = client.capsule(capsule_id)
    tools = Tools(client, capsule, limit, setting)
    reading = (tools.follow, tools.read_file, tools.list_files, tools.diff)
    saving = (tools.checkpoint, tools.restore, tools.snapshot)
    for tool in (tools.run, tools.run_python, tools.stop, tools.write_file, *saving, *reading):
        hints = ToolAnnotations(read_only_hint=tool in reading)
        server.add_tool(
            _explaining(tool, capsule if setting.syncs else None), annotations=hints, structured_output=False
        )
    return server


def serve(address: str | None, capsule_id: str, limit: int, setting: Setting) -> None:
    """Serve a capsule on standard input and output, until the input ends."""

    async def main() -> None:
        async with AsyncClient(address) as client:
            await build_server(client, capsule_id, limit, setting).run_stdio_async()

    anyio.run(main)
