"""From `RUN`, `COPY` and `ADD` to the actions that they stand for."""

import posixpath
import re
import urllib.parse
from collections.abc import Awaitable, Callable, Container
from typing import Any, cast

from capsule_client.wire.quantities import parse_size

from ..link.build_messages import Placement, Selection, select
from .dockerfile.flags import flag, flag_values, is_true, mount_fields
from .dockerfile.instructions import Instruction
from .dockerfile.settings import DEFAULT_SHELL, command_of
from .dockerfile.words import Expander, Mistake
from .steps import CopyFiles, Download, Origin, RunCommand, Stage, StepMount

_GIT_ADDRESS = re.compile(r"git@|git://|ssh://|https?://.*\.git(#.*)?$")
_MODE = re.compile(r"0?[0-7]{1,4}|[ugoa]*[-+=][rwxXst]*(,[ugoa]*[-+=][rwxXst]*)*")


def within(directory: str, path: str) -> str:
    """Resolve a path against a working directory, with no look at any file."""
    return "/" + posixpath.normpath(posixpath.join("/", directory, path)).lstrip("/")


class Actions:
    """Reads the instructions of one stage, with its variables and settings as they are at each."""

    def __init__(
        self, stage: Stage, expander: Expander, find: Callable[[str], Awaitable[Origin]], secrets: Container[str]
    ) -> None:
        """`find` returns the stage or image of a name, and `secrets` has the ids of those that were given."""
        self._stage = stage
        self._expander = expander
        self._find = find
        self._secrets = secrets

    def expand(self, text: str) -> str:
        return self._expander.word(text, self._stage.scope)

    async def run(self, instruction: Instruction) -> RunCommand:
        settings = self._stage.settings
        argv, script = command_of(instruction, settings), None
        if heredocs := instruction.heredocs:
            text = "\n".join([instruction.rest, *(each.raw + each.name for each in heredocs)])
            if instruction.rest == heredocs[0].marker:
                text = heredocs[0].content
            argv = [*(settings.shell or DEFAULT_SHELL), text]
            if text.startswith("#!"):
                argv, script = text[2:].partition("\n")[0].strip().split(None, 1), text
        if not argv:
            raise Mistake("RUN needs a program")
        mounts = [await self._mount(text) for text in flag_values(instruction, "mount")]
        is_offline = flag(instruction, "network") == "none"
        variables = dict(self._stage.scope)
        directory = within(settings.directory, ".")
        return RunCommand(argv, variables, settings.user, directory, list(filter(None, mounts)), is_offline, script)

    async def _mount(self, text: str) -> StepMount | None:
        """Read a `--mount`. A secret that is not required, and was not given, is no mount."""
        fields = {key: self.expand(value) for key, value in mount_fields(text).items()}
        kind = fields["type"]
        target = fields.get("target") and within(self._stage.settings.directory, fields["target"])
        is_writable = is_true(fields.get("rw", str(kind != "bind"))) and not is_true(fields.get("ro", "false"))
        try:
            mode = int(fields.get("mode", {"secret": "400", "tmpfs": "1777"}.get(kind, "755")), 8) & 0o7777
            attributes = mode, int(fields.get("uid", 0)), int(fields.get("gid", 0))
            size = parse_size(fields.get("size", "0"))
        except ValueError:
            raise Mistake("a mount's `mode`, `uid`, `gid` and `size` are numbers") from None
        if fields.get("sharing", "locked") not in ("shared", "private", "locked"):
            raise Mistake("a mount's `sharing` is shared, private or locked")
        source = fields.get("id") or fields.get("source") or ""
        if kind == "secret":
            source = source or posixpath.basename(target or "") or fields.get("env", "")
            if source not in self._secrets:
                if is_true(fields.get("required", "false")):
                    raise Mistake(f"the secret {source!r} is required; give it with --secret")
                return None
            target = target or ("" if "env" in fields else f"/run/secrets/{posixpath.basename(source)}")
        origin = await self._find(fields["from"]) if fields.get("from") else None
        source = source or (target if kind == "cache" else ".") or ""
        variable = fields.get("env", "")
        return StepMount(cast(Any, kind), target or "", source, origin, is_writable, variable, attributes, size)

    async def copy(self, instruction: Instruction) -> list[CopyFiles]:
        """Read a `COPY` or an `ADD`. Each download is an action of its own."""
        *sources, last = instruction.as_list() or [""]
        if not sources:
            raise Mistake(f"{instruction.name} needs a source and a destination")
        documents = {each.marker: each for each in instruction.heredocs}
        paths = [self.expand(source) for source in sources if source not in documents]
        urls = [path for path in paths if re.match(r"https?://", path) or _GIT_ADDRESS.match(path)]
        checksum = self.expand(flag(instruction, "checksum"))
        if checksum and not (len(urls) == 1 and re.fullmatch(r"sha(256|384|512):[0-9a-f]+", checksum)):
            raise Mistake("--checksum takes sha256:HEX, and one address to download")
        if urls and instruction.name == "COPY":
            raise Mistake("COPY takes no address; use ADD")
        unpack = flag(instruction, "unpack")
        selection: Selection = {
            "paths": [path for path in paths if path not in urls],
            "documents": [
                (
                    each.name,
                    self._expander.document(each.content, self._stage.scope) if each.is_expanded else each.content,
                )
                for each in instruction.heredocs
            ],
            "excluded": [self.expand(pattern) for pattern in flag_values(instruction, "exclude")],
            "keeps_parents": is_true(flag(instruction, "parents", "false")),
            "keeps_top": False,
            "unpacks": instruction.name == "ADD" and is_true(unpack or "true"),
        }
        placement = self._placement(instruction, self.expand(last))
        placement["is_folder"] |= len(sources) > 1
        origin = await self._find(name) if (name := self.expand(flag(instruction, "from"))) else None
        actions = [CopyFiles(origin, selection, placement)] if selection["paths"] or documents else []
        for download in (_download(url, checksum) for url in urls):
            whole = select("*") | {"unpacks": is_true(unpack or "false")}
            actions.append(CopyFiles(download, whole, placement))
        return actions

    def _placement(self, instruction: Instruction, destination: str) -> Placement:
        mode = self.expand(flag(instruction, "chmod"))
        if mode and not _MODE.fullmatch(mode):
            raise Mistake(f"--chmod={mode} is neither an octal mode nor one like u+x")
        return {
            "destination": within(self._stage.settings.directory, destination),
            "is_folder": posixpath.basename(destination) in ("", ".", "..")
            or is_true(flag(instruction, "parents", "0")),
            "owner": self.expand(flag(instruction, "chown")),
            "mode": mode,
        }


def _download(url: str, checksum: str) -> Download:
    if _GIT_ADDRESS.match(url):
        raise Mistake("ADD of a git repository is not supported; clone it in a RUN")
    try:
        name = posixpath.basename(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
    except ValueError as error:
        raise Mistake(f"{url} is no address: {error}") from None
    return Download(url, checksum, "__unnamed__" if name in ("", ".", "..") or "\0" in name else name)
