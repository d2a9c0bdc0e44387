"""Named shells. Each command is a new shell that loads the last one's state and saves its own as it exits.

No process waits between commands, so there is nothing that a command could wedge.
"""

import os
import re
import shlex
import string

from ..linux.paths import read_regular

STATE_BYTES = 32 * 1024 * 1024
END = "capsule-state-end"
UMASK = 0o022
SAVED_UMASK = re.compile(r"^umask ([0-7]+)$", re.MULTILINE)
EXPORTED = re.compile(r"export |declare -[b-zB-Z]*x[b-zB-Z]* \w+=")
# The shell keeps these itself.
OWN = frozenset(
    """
    _ BASH BASHOPTS BASHPID COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD
    LINENO OPTIND PIPESTATUS PPID PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID
    """.split()
)
OWN_PREFIXES = ("BASH_", "__capsule")

# Listing names by their first letter needs no fork, as `$(compgen -v)` would.
_NAMES = " ".join(f'"${{!{letter}@}}"' for letter in string.ascii_letters + "_")
_SAVE_BASH = rf"""
  builtin local __capsule_name
  builtin shopt -p; builtin umask -p; builtin alias -p
  builtin unset -f __capsule_save; builtin declare -f; builtin declare -Fx
  for __capsule_name in {_NAMES}; do
    builtin printf '\0%s\0%s\0' "$__capsule_name" "${{!__capsule_name}}"
    builtin declare -p "$__capsule_name"
  done
"""
_SAVE_SH = r"""  printf 'umask '; umask; printf '\0'; set; printf '\0'; export -p"""
_SAVE = r"""
__capsule_save() {{
  set +eux
  {{ command printf '%s\0' "$PWD"; {dump}
  command printf '\0{end}'; }} >|{path}
  __capsule_saved=1
}}
trap '{{ [ "${{__capsule_saved-}}" ] || __capsule_save; }} 2>/dev/null' EXIT
"""
# The last step saves too, in case the text has replaced the trap.
RUN = '. {path}; eval "$__capsule_text"; {{ __capsule_status=$?; __capsule_save; }} 2>/dev/null; exit $__capsule_status'

# A variable's value, and the shell text that declares it.
Variables = dict[str, tuple[str, str]]


def _parse_bash(fields: list[str]) -> Variables:
    return {name: (value, text) for name, value, text in zip(fields[::3], fields[1::3], fields[2::3], strict=True)}


def _parse_sh(fields: list[str]) -> Variables:
    everything, exports = map(shlex.split, fields)
    exported = {word.partition("=")[0] for word in exports}
    pairs = (word.partition("=") for word in everything)
    return {
        name: (value, f"{'export ' if name in exported else ''}{name}={shlex.quote(value)}\n")
        for name, _, value in pairs
        if name.isidentifier()
    }


class Shell:
    def __init__(self) -> None:
        self.directory: str | None = None
        self._definitions = ""
        self._variables: dict[str, str] = {}
        # What a program gets of the state. None stands for a variable that is not exported.
        self.exported: dict[str, str | None] = {}
        self.umask = UMASK

    def script(self, text: str, own: dict[str, str], state_path: str, *, bash: bool) -> str:
        """What the shell loads before it runs `text`. The command's own variables win over saved ones."""
        restored = "".join(line for name, line in self._variables.items() if name not in own)
        state = f"{{ eval {shlex.quote(restored + self._definitions)}; }} 2>/dev/null"
        save = _SAVE.format(dump=_SAVE_BASH if bash else _SAVE_SH, end=END, path=state_path)
        return f"{save}\n__capsule_text={shlex.quote(text)}\n{state}\n:\n"

    def load(self, state_path: str, given: dict[str, str], own: dict[str, str], *, bash: bool) -> None:
        """Take the saved state, if it is whole. Only what the command changed from `given` carries over."""
        try:
            directory, definitions, *fields, end = os.fsdecode(read_regular(state_path, STATE_BYTES)).split("\0")
            found = _parse_bash(fields) if bash else _parse_sh(fields)
        except OSError, ValueError:
            return
        if end != END:
            return
        self.directory, self._definitions = directory or None, definitions
        kept = {name: f"unset {name}\n" for name in given if name.isidentifier()}
        exported: dict[str, str | None] = {}
        for name, (value, line) in found.items():
            exported[name] = value if EXPORTED.match(line) else None
            kept.pop(name, None)
            if given.get(name) != value:
                kept[name] = f"unset {name}; {line}" if name in given else line
            elif name in self._variables and name in own:
                kept[name], exported[name] = self._variables[name], self.exported[name]
        self._variables = {
            name: line for name, line in kept.items() if name not in OWN and not name.startswith(OWN_PREFIXES)
        }
        self.exported = {name: exported.get(name) for name in self._variables}
        self.umask = int(mask[1], 8) if (mask := SAVED_UMASK.search(definitions)) else UMASK
