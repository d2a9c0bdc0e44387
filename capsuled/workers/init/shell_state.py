"""Parsing the state that a named shell saved, into shell text that restores it.

Runs in the init, as the capsule's root. A command wrote the state, so it is untrusted.
"""

import os
import re
import shlex
from typing import NamedTuple

# The shell maintains these variables itself, so they are not restored.
OWN_IN_SH = frozenset("_ EPOCHREALTIME EPOCHSECONDS FUNCNAME LINENO PPID PWD RANDOM SHLVL".split())
OWN_IN_BASH = frozenset(
    """
    _ BASH BASHOPTS BASHPID BASH_ALIASES BASH_ARGC BASH_ARGV BASH_ARGV0 BASH_CMDS BASH_COMMAND BASH_EXECUTION_STRING
    BASH_LINENO BASH_MONOSECONDS BASH_SOURCE BASH_SUBSHELL BASH_TRAPSIG BASH_VERSINFO BASH_VERSION BASH_XTRACEFD
    COMP_WORDBREAKS DIRSTACK EPOCHREALTIME EPOCHSECONDS EUID FUNCNAME GROUPS HISTCMD LINENO PIPESTATUS
    PPID PWD RANDOM SECONDS SHELLOPTS SHLVL SRANDOM UID
    """.split()
)
# Every bash starts with these on.
DEFAULT_OPTIONS = {"braceexpand", "hashall", "interactive-comments"}
# These would show our own steps, so they are set only as the command begins.
TRACING = {"xtrace": "x", "verbose": "v"}
# With these on, no later command would run.
NOT_CARRIED = {"noexec", "onecmd", "interactive", "stdin", ""}

_DECLARATION = re.compile(
    r"""declare -([\w-]+) (\w+)(?:=((?:"(?:[^"\\]|\\.)*+"|\$'(?:[^'\\]|\\.)*+'|'[^']*+'|\\.|[^\n"'])*+))?\n""",
    re.DOTALL,
)
_QUOTED_ESCAPE = re.compile(r'\\([\\"$`])')
_C_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)", re.DOTALL)
_C_LETTERS = dict(zip(b"abEefnrtv", b"\a\b\033\033\f\n\r\t\v", strict=True))
_LIMIT = re.compile(r"-([a-zA-Z])\) (\w+)$", re.MULTILINE)

# By `S` or `H`, and then by the letter of the option of `ulimit`.
Limits = dict[str, dict[str, str]]


class Variable(NamedTuple):
    """One shell variable, with the shell text that declares it."""

    declaration: str
    # What a program gets, if it is exported.
    exported: str | None
    # Whether it is exported and nothing more, as one from the environment is.
    is_plain: bool


class State(NamedTuple):
    """All that one command of a named shell passes on to the next."""

    status: int
    directory: str
    umask: int
    variables: dict[str, Variable]
    # The positional parameters, as the words that follow `set`.
    arguments: str
    # Restores the rest, once the variables are back.
    definitions: str
    # The letters of `set -x` and `set -v`, where they are on.
    tracing: str


def _c_character(escape: re.Match[bytes]) -> bytes:
    """Decode one backslash escape of a `$'...'` string."""
    code = escape[1]
    return bytes([int(code, 8) if len(code) == 3 else _C_LETTERS.get(code[0], code[0])])


def _unquote(word: str) -> str:
    """Read a value as `declare -p` writes it."""
    if word.startswith("$'"):
        return os.fsdecode(_C_ESCAPE.sub(_c_character, os.fsencode(word[2:-1]))).partition("\0")[0]
    return _QUOTED_ESCAPE.sub(r"\1", word[1:-1])


def _bash_variables(text: str) -> dict[str, Variable]:
    """Parse the output of `declare -p`, without the variables that bash or our own functions maintain."""
    variables = {}
    position = 0
    while position < len(text):
        if (match := _DECLARATION.match(text, position)) is None:
            # Bash also lists what it inherited under a name that no variable can have.
            position = text.index("\n", position) + 1
            continue
        position = match.end()
        flags, name, value = match.groups()
        # `t` means nothing on a variable, and marks the globals after an exit from within a function.
        flags = flags.replace("t", "") or "-"
        exported = _unquote(value) if "x" in flags and value is not None and not set(flags) & set("aAn") else None
        if name in OWN_IN_BASH:
            if "x" in flags and name not in OWN_IN_SH:
                variables[name] = Variable(f"export {name}\n", exported, False)
        elif not name.startswith("__capsule"):
            declaration = f"declare -{flags} {name}{'' if value is None else f'={value}'}\n"
            variables[name] = Variable(declaration, exported, flags == "x")
    return variables


def _restore_functions(listing: str, text: str) -> str:
    """Return shell text that defines the functions again, given the output of `declare -F` and `declare -f`.

    Each is defined by itself, so that one that bash prints wrongly does not take the others with it.
    """
    steps = []
    end = len(text)
    for name in reversed(re.findall(r"^declare -\w+ (.+)$", listing, re.MULTILINE)):
        start = text.rfind(f"{name} () \n{{ \n", 0, end)
        while start > 0 and not text.endswith(("\n", "\nfunction "), 0, start):
            start = text.rfind(f"{name} () \n{{ \n", 0, start)
        if start >= 0:
            if name != "trap" and not name.startswith("__capsule"):
                steps.append(f"builtin eval {shlex.quote(f'function {text[start:end]}')}\n")
            end = text.rfind("\n", 0, start) + 1
    return "".join(steps)


def parse_limits(soft: str, hard: str) -> Limits:
    """Parse the output of `ulimit -Sa` and `ulimit -Ha`."""
    return {"S": dict(_LIMIT.findall(soft)), "H": dict(_LIMIT.findall(hard))}


def _restore_limits(limits: Limits, defaults: Limits) -> str:
    """Return shell text that sets the limits that were changed. `ulimit` shows some of the others rounded."""
    changed = ((kind, *limit) for kind in "SH" for limit in limits[kind].items() - defaults[kind].items())
    return "".join(f"ulimit -{kind}{letter} {value}\n" for kind, letter, value in changed)


def _restore_options(options: set[str], shopts: str) -> str:
    """Return shell text that restores the options of `set -o` and `shopt`."""
    steps = [f"set +o {name}" for name in DEFAULT_OPTIONS - options]
    steps += [f"set -o {name}" for name in options - DEFAULT_OPTIONS - TRACING.keys() - NOT_CARRIED]
    # These follow `set -o posix`, which changes some of them. Turning off the ones left out would reset other options.
    off = re.findall(r"^shopt -u (?!extdebug|compat)(\w+)$", shopts, re.MULTILINE)
    on = re.findall(r"^shopt -s (\w+)$", shopts, re.MULTILINE)
    steps += [f"shopt -{switch} {' '.join(names)}" for switch, names in (("u", off), ("s", on)) if names]
    return "; ".join(f"builtin {step} || :" for step in steps)


def parse_bash(fields: list[str], default_limits: Limits, earlier: State) -> State:
    """Parse the fields that bash saved. `earlier` is the state with which the command began."""
    shopts, declarations, status, option_list, directory, umask, names, functions, aliases, *rest = fields
    soft, hard, arguments, stack = rest
    options = set(option_list.split(":"))
    variables = _bash_variables(declarations)
    # This one turns on the POSIX mode, in which some functions cannot be defined.
    posix = variables.get("POSIXLY_CORRECT", Variable("", None, False))
    if posix.declaration:
        variables["POSIXLY_CORRECT"] = posix._replace(declaration="")
    # Functions and aliases come late, since they may have a builtin's name. Aliases are not yet expanded.
    steps = [
        "".join(f"pushd -n -- {folder} >/dev/null\n" for folder in reversed(stack.splitlines())),
        _restore_limits(parse_limits(soft, hard), default_limits),
        f"{aliases}shopt -s extglob\n",
        _restore_functions(names, functions),
        posix.declaration,
        _restore_options(options, shopts),
    ]
    # None are saved from within a function, which has its own.
    arguments = arguments or earlier.arguments
    return State(int(status), directory[:-1], int(umask, 8), variables, arguments, "".join(steps), _tracing(options))


def _tracing(options: set[str]) -> str:
    """Return the letters of the tracing options that are on."""
    return "".join(letter for name, letter in TRACING.items() if name in options)


def _names(listing: str) -> set[str]:
    """Return the names in the output of `export -p` or `readonly -p`, among its other words."""
    return {word.partition("=")[0] for word in shlex.split(listing)}


def parse_sh(fields: list[str]) -> State:
    """Parse the fields that a POSIX shell saved."""
    option_lines, status, directory, umask, assignments, exports, constants, aliases, *arguments = fields
    exported = _names(exports)
    constant = _names(constants)
    variables = {}
    for name, _, value in (word.partition("=") for word in shlex.split(assignments)):
        if name.isidentifier() and name not in OWN_IN_SH and not name.startswith("__capsule"):
            marks = f"; export {name}" if name in exported else ""
            if name in constant:
                marks += f"; readonly {name}"
            is_plain = name in exported and name not in constant
            text = f"{name}={shlex.quote(value)}{marks}\n"
            variables[name] = Variable(text, value if name in exported else None, is_plain)
    options = set(re.findall(r"^set -o (\w+)$", option_lines, re.MULTILINE))
    steps = [f"alias {shlex.quote(word)}" for word in shlex.split(aliases) if "=" in word]
    steps += [f"set -o {name}" for name in options - TRACING.keys() - NOT_CARRIED]
    words = shlex.join(["--", *arguments])
    return State(int(status), directory[:-1], int(umask, 8), variables, words, "; ".join(steps), _tracing(options))
