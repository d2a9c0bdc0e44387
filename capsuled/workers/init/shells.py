"""Named shells. Each command is a new shell that loads the last one's state and saves its own as it exits.

No process waits between commands, so there is nothing that a command could wedge.
"""

import os
import shlex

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
    def __init__(self) -> None:
        self.directory: str | None = None
        self._state = State(0, "", UMASK, {}, "--", "", "")
        # Where the variables differ from those that a command is given.
        self._variables: dict[str, Variable] = {}
        self._default_limits: Limits | None = None

    @property
    def umask(self) -> int:
        return self._state.umask

    @property
    def exported(self) -> dict[str, str | None]:
        """What a program gets of the variables. None stands for one that it does not get."""
        return {name: variable.exported for name, variable in self._variables.items()}

    def script(self, text: str, own: dict[str, str], state_path: str, *, bash: bool) -> str:
        """Write what the shell loads before it runs `text`. The command's own variables win over saved ones."""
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
        """Take the saved state, if it is whole. Only what the command changed from `given` carries over."""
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
        changes = {}
        for name in dict.fromkeys([*found, *given, *PRESET]):
            variable = found.get(name)
            reset = f"unset -v {name}\n" * (name in given or name in PRESET)
            if not name.isidentifier() or name in shell_state.OWN_IN_SH:
                continue
            if variable is None:
                changes[name] = Variable(reset, None, False)
            elif variable.is_plain and name in given and variable.exported == given[name]:
                if name in own and name in self._variables:
                    changes[name] = self._variables[name]
            elif variable.declaration != NO_TERMINAL:
                changes[name] = variable._replace(declaration=reset * (name in given) + variable.declaration)
        return changes
