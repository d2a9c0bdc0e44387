"""Named shells. Each command is a new shell that loads the last one's state and saves its own as it exits.

No process waits between commands, so there is nothing that a command could wedge.
"""

import json
import os
import shlex
from typing import Self

from ...link.packets import Json
from ...linux.paths import read_regular
from . import shell_scripts, shell_state
from .shell_state import Limits, State, Variable

STATE_BYTES = 32 * 1024 * 1024
UMASK = 0o022
# A shell sets these itself, so their absence means that a command unset them.
PRESET = ("IFS", "OPTIND", "PS4")
# What bash makes up when no terminal is named, which must not hide a later command's.
NO_TERMINAL = 'declare -- TERM="dumb"\n'


class Shell:
    """The state of one named shell between its commands."""

    def __init__(self) -> None:
        self.directory: str | None = None
        self._state = State(0, "", UMASK, {}, "--", "", "")
        # Where the variables differ from those that a command is given.
        self._variables: dict[str, Variable] = {}
        self._default_limits: Limits | None = None

    def to_json(self) -> Json:
        """Describe the shell for another init. That may be of a later version, so no key may be renamed."""
        return {
            "directory": self.directory,
            "status": self._state.status,
            "umask": self._state.umask,
            "arguments": self._state.arguments,
            "definitions": self._state.definitions,
            "tracing": self._state.tracing,
            "variables": {
                name: [each.declaration, each.exported, each.is_plain] for name, each in self._variables.items()
            },
            "default_limits": self._default_limits,
        }

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        """Rebuild a shell from what `to_json` gave."""
        shell = cls()
        shell.directory = saved["directory"]
        shell._state = shell._state._replace(
            status=saved["status"],
            umask=saved["umask"],
            arguments=saved["arguments"],
            definitions=saved["definitions"],
            tracing=saved["tracing"],
        )
        shell._variables = {name: Variable(*each) for name, each in saved["variables"].items()}
        shell._default_limits = saved["default_limits"]
        return shell

    @property
    def umask(self) -> int:
        return self._state.umask

    @property
    def exported(self) -> dict[str, str | None]:
        """The shell's changes to a program's environment. None stands for a variable that is removed from it."""
        return {name: variable.exported for name, variable in self._variables.items()}

    def script(self, text: str, own: dict[str, str], state_path: str, *, bash: bool) -> str:
        """Return the script that restores the state before `text` runs, and saves it to `state_path` afterwards.

        `own` are the command's own variables, which win over saved ones.
        """
        state = self._state
        dialect = shell_scripts.BASH if bash else shell_scripts.SH
        if state.tracing:
            text = f"{{ \\set -{state.tracing}; \\__capsule_return && \\:; }} 2>/dev/null\n{text}"
        variables = "".join(each.declaration for name, each in self._variables.items() if name not in own)
        steps = [
            f"__capsule_status={state.status} __capsule_text={shlex.quote(text)}",
            dialect.functions.substitute(state=state_path),
            shell_scripts.BASH_LIMITS.substitute(state=state_path) if bash and not self._default_limits else "",
            f"printf '\\0' >>{state_path}",
            f"set {state.arguments}",
            f"{{ eval {shlex.quote(variables)}; eval {shlex.quote(state.definitions)}; }} 2>/dev/null",
        ]
        return "\n".join(steps)

    def load(self, state_path: str, given: dict[str, str], own: dict[str, str], *, bash: bool) -> None:
        """Take the state that a command saved, unless it is incomplete.

        `given` is the environment that the command started with, and `own` the part of that which was for it alone.
        Only what the command changed carries over.
        """
        try:
            self._state = self._read(state_path, bash)
        except OSError, ValueError:
            return
        self.directory = self._state.directory or None
        self._variables = self._find_changes(self._state.variables, given, own)

    def _read(self, state_path: str, bash: bool) -> State:
        first, *fields, end = os.fsdecode(read_regular(state_path, STATE_BYTES)).split("\0")
        if end != shell_scripts.END:
            raise ValueError("the state is incomplete")
        if not bash:
            return shell_state.parse_sh(fields)
        if self._default_limits is None:
            hard, *fields = fields
            self._default_limits = shell_state.parse_limits(first, hard)
        return shell_state.parse_bash(fields, self._default_limits, self._state)

    def _find_changes(
        self, found: dict[str, Variable], given: dict[str, str], own: dict[str, str]
    ) -> dict[str, Variable]:
        """Return the variables in which `found` differs from the environment that the command was given."""
        changes = {}
        for name in dict.fromkeys([*found, *given, *PRESET]):
            variable = found.get(name)
            reset = f"unset -v {name}\n" if name in given or name in PRESET else ""
            if not name.isidentifier() or name in shell_state.OWN_IN_SH:
                continue
            if variable is None:
                changes[name] = Variable(reset, None, False)
            elif variable.is_plain and name in given and variable.exported == given[name]:
                if name in own and name in self._variables:
                    changes[name] = self._variables[name]
            elif variable.declaration != NO_TERMINAL:
                if name in given:
                    # Otherwise the declaration would keep the inherited variable's attributes.
                    variable = variable._replace(declaration=reset + variable.declaration)
                changes[name] = variable
        return changes


def dump_shells(shells: dict[str, Shell]) -> bytes:
    """Encode all named shells, as their last finished commands left them."""
    return json.dumps({name: shell.to_json() for name, shell in shells.items()}).encode()


def load_shells(data: bytes) -> dict[str, Shell]:
    """Decode what `dump_shells` gave in another init."""
    return {name: Shell.from_json(saved) for name, saved in json.loads(data).items()}
