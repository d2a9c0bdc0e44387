"""Working out a Dockerfile's stages and steps. Any mistake in it shows here, before a step has run."""

import os
import re
from collections.abc import Awaitable, Callable, Container, Mapping
from typing import NamedTuple

import msgspec

from capsule_client.wire.errors import InvalidParams, NotFound
from capsule_client.wire.images import ImageSettings

from ..images.catalog import Image
from ..images.host import PATH
from ..linux.platform import ARCHITECTURE
from .actions import Actions, within
from .dockerfile.flags import check, flag, is_true
from .dockerfile.instructions import Instruction, at_line, parse_dockerfile
from .dockerfile.settings import apply_setting, unset
from .dockerfile.words import Expander, Mistake
from .steps import BuildStep, MakeDirectory, Stage

PLATFORM = {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE, "VARIANT": ""}
PREDEFINED = {f"{side}{name}": value for side in ("BUILD", "TARGET") for name, value in PLATFORM.items()}
MOST_STAGES = 100


class Section(NamedTuple):
    """The instructions of one stage."""

    # Its own in lower case, or else its number.
    name: str
    start: Instruction
    body: list[Instruction]


def _stage_name(start: Instruction, sections: list[Section]) -> str:
    words = start.rest.split()
    if len(sections) == MOST_STAGES:
        raise Mistake(f"a Dockerfile has at most {MOST_STAGES} stages")
    if len(words) == 1:
        return str(len(sections))
    if len(words) != 3 or words[1].upper() != "AS" or not re.fullmatch(r"[a-z][a-z0-9_.-]*", words[2].lower()):
        raise Mistake("FROM takes an image, and perhaps AS and a name that starts with a letter")
    return words[2].lower()


class Planner:
    """Plans the stages that a target needs, and no others."""

    def __init__(
        self,
        text: str,
        arguments: Mapping[str, str],
        secrets: Container[str],
        find_image: Callable[[str], Awaitable[Image]],
    ) -> None:
        instructions = parse_dockerfile(text)
        self._given = arguments
        self._secrets = secrets
        self._find_image = find_image
        self._expander = Expander(instructions[0].escape)
        self._globals = PREDEFINED | {name: arguments[name] for name in PREDEFINED.keys() & arguments.keys()}
        self._sections: list[Section] = []
        self._planning: set[int] = set()
        # By the number of each section, in an order in which they could be built.
        self.stages: dict[int, Stage] = {}
        for instruction in instructions:
            with at_line(instruction.line):
                self._sort(instruction)
        if not self._sections:
            raise InvalidParams("the Dockerfile has no FROM")

    def _sort(self, instruction: Instruction) -> None:
        check(instruction)
        if instruction.name == "FROM":
            self._sections.append(Section(_stage_name(instruction, self._sections), instruction, []))
        elif self._sections:
            self._sections[-1].body.append(instruction)
        elif instruction.name == "ARG":
            self._declare(instruction, self._globals)
        else:
            raise Mistake(f"only ARG may come before the first FROM, and this is {instruction.name}")

    def _declare(self, instruction: Instruction, scope: dict[str, str]) -> None:
        """Give each argument the caller's value, or else its default, or else the one from before the first stage."""
        for word in instruction.as_words():
            name, has_default, default = word.partition("=")
            if not (name := self._expander.word(name, scope)):
                raise Mistake("an ARG needs a name")
            value = self._expander.word(default, scope) if has_default else self._globals.get(name)
            if (value := self._given.get(name, value)) is not None:
                scope[name] = value

    def _number_of(self, name: str, before: int) -> int | None:
        matching = (number for number in reversed(range(before)) if self._sections[number].name == name.lower())
        return next(matching, None)

    async def plan(self, target: str | None) -> Stage:
        """Plan a stage, by default the last, with all that it needs."""
        count = len(self._sections)
        number = count - 1 if target is None else self._number_of(target, count)
        if number is None:
            names = ", ".join(section.name for section in self._sections)
            raise InvalidParams(f"the Dockerfile has no stage {target!r}, only {names}", field="target")
        return await self._stage(number)

    async def _origin(self, name: str) -> Stage | Image:
        """Return the stage or the image that a `from` names."""
        count = len(self._sections)
        number = int(name) if re.fullmatch(r"[0-9]{1,3}", name) else self._number_of(name, count)
        if number is None:
            return await self._image(name)
        if number >= count or number in self._planning:
            raise Mistake(f"there is no stage {name}" if number >= count else f"the stage {name} depends on itself")
        return await self._stage(number)

    async def _image(self, name: str) -> Image:
        try:
            image = await self._find_image(name)
        except NotFound as error:
            raise Mistake(str(error)) from None
        if image.on_host:
            raise Mistake(f"{name} is made of the host's own programs, and nothing can be built on those")
        return image

    async def _begin(self, number: int) -> Stage:
        name, start, _ = self._sections[number]
        platform = self._expander.word(flag(start, "platform"), self._globals)
        if platform and ARCHITECTURE not in platform.split("/")[:2] and os.uname().machine not in platform.split("/"):
            raise Mistake(f"the platform {platform} is not this host's, which is linux/{ARCHITECTURE}")
        if not (source := self._expander.word(start.rest.split()[0], self._globals)):
            raise Mistake("the image's name is empty; is an ARG missing before the first FROM?")
        if source == "scratch":
            return Stage(name, None, ImageSettings(variables={"PATH": PATH}), {"PATH": PATH})
        if (earlier := self._number_of(source, number)) is not None and not source.isdecimal():
            base = await self._origin(str(earlier))
        else:
            base = await self._image(source)
        settings = msgspec.structs.replace(base.settings if isinstance(base, Stage) else base.full_settings)
        return Stage(name, base, settings, dict(base.scope if isinstance(base, Stage) else settings.variables))

    async def _stage(self, number: int) -> Stage:
        if number not in self.stages:
            _, start, body = self._sections[number]
            self._planning.add(number)
            with at_line(start.line):
                stage = await self._begin(number)
            inherited = [
                each._replace(line=start.line) for text in stage.settings.on_build for each in parse_dockerfile(text)
            ]
            stage.settings.on_build = []
            names = {each.name for each in (*inherited, *body)}
            if "ENTRYPOINT" in names and "CMD" not in names:
                stage.settings.command = []
            actions = Actions(stage, self._expander, self._origin, self._secrets)
            for instruction in (*inherited, *body):
                with at_line(instruction.line):
                    check(instruction)
                    await self._add(stage, actions, instruction)
            self._planning.remove(number)
            self.stages[number] = stage
        return self.stages[number]

    async def _add(self, stage: Stage, actions: Actions, instruction: Instruction) -> None:
        settings = stage.settings
        line, text = instruction.line, instruction.text
        match instruction.name:
            case "ARG":
                self._declare(instruction, stage.scope)
            case _ if is_true(flag(instruction, "unset", "false")):
                names = set(map(actions.expand, instruction.as_json() or instruction.as_words()))
                unset(instruction, settings, names)
                for name in names if instruction.name == "ENV" else ():
                    stage.scope.pop(name, None)
            case "ENV":
                new = {actions.expand(name): actions.expand(value) for name, value in instruction.as_pairs()}
                if "" in new:
                    raise Mistake("a variable needs a name")
                settings.variables = settings.variables | new
                stage.scope |= new
            case "WORKDIR":
                settings.directory = within(settings.directory, actions.expand(instruction.rest))
                stage.steps.append(BuildStep(line, text, MakeDirectory(settings.directory, settings.user)))
            case "RUN":
                stage.steps.append(BuildStep(line, text, await actions.run(instruction)))
            case "COPY" | "ADD":
                stage.steps += [BuildStep(line, text, action) for action in await actions.copy(instruction)]
            case _:
                apply_setting(instruction, settings, actions.expand)
