"""The shell text that surrounds each command of a named shell, and saves its state as it ends.

The state is saved by the last step or, if the shell exits before that, by a trap. A command may set an exit trap of its
own, so `trap` is wrapped to put ours in front of it. Fields of the saved state end with NUL.
"""

import string
from typing import NamedTuple

END = "capsule-state-end"


class Dialect(NamedTuple):
    """The shell text for one kind of shell: bash, or a POSIX `sh`."""

    # Defines our functions, and takes @@state, the path of the file to save to.
    functions: string.Template
    # The whole command line, which takes @@script, the path of the file that restores the state.
    line: string.Template


class _Template(string.Template):
    """A template whose fields begin with `@@`, since shell text is full of `$`."""

    delimiter = "@@"


# `&& :` passes the status on without tripping `set -e`.
_HOOK = r"""{ \__capsule_save "$@" && \:; } 2>/dev/null; """

_BASH_FUNCTIONS = rf"""
__capsule_hook='{_HOOK}'
__capsule_return() {{ builtin return "$__capsule_status"; }}
# After an exit from within functions, their locals hide the globals. This marks the globals, and lists the marked
# ones after each `unset`, which takes away the innermost variable of a name.
__capsule_globals() {{
  builtin mapfile -t __capsule_names < <(builtin compgen -v -X '__capsule*')
  builtin declare -gt "${{__capsule_names[@]}}"
  for __capsule_name in "${{FUNCNAME[@]}}"; do
    builtin declare -pt
    builtin unset -v "${{__capsule_names[@]}}"
  done
}}
__capsule_save() {{
  __capsule_status=$?
  [[ ${{__capsule_saved-}} || $BASHPID != "$$" ]] && builtin return "$__capsule_status"
  __capsule_saved=$SHELLOPTS:
  builtin set +xv
  builtin trap - DEBUG RETURN ERR
  builtin trap '' XFSZ
  {{
    builtin shopt -p; builtin printf '\0'
    if ((${{#FUNCNAME[@]}} > 1)); then (__capsule_globals); else builtin declare -p; fi
    builtin set +o posix
    builtin printf '\0%s\0%s\0' "$__capsule_status" "$__capsule_saved"
    builtin pwd; builtin printf '\0'
    builtin umask; builtin printf '\0'
    builtin declare -F; builtin printf '\0'
    builtin declare -f; builtin printf '\0'
    builtin alias -p; builtin printf '\0'
    builtin ulimit -Sa; builtin printf '\0'
    builtin ulimit -Ha; builtin printf '\0'
    ((${{#FUNCNAME[@]}} > 1)) || builtin printf ' %q' -- "$@"; builtin printf '\0'
    ((${{#DIRSTACK[@]}} < 2)) || builtin printf '%q\n' "${{DIRSTACK[@]:1}}"
    builtin printf '\0{END}'
  }} >>@@state
  builtin return "$__capsule_status"
}}
trap() {{
  {{ builtin local - __capsule_action __capsule_name __capsule_failed=0; builtin set +eux; }} 2>/dev/null
  if [[ $1 == -- ]]; then builtin shift; elif [[ $1 == -?* ]]; then builtin trap "$@"; builtin return; fi
  (($#)) || {{ builtin trap; builtin return; }}
  if (($# == 1)) || [[ $1 && $1 != *[!0-9]* ]]; then __capsule_action=-; else __capsule_action=$1; builtin shift; fi
  for __capsule_name; do
    case $__capsule_name:$__capsule_action in
      0:- | [Ee][Xx][Ii][Tt]:-) builtin trap -- "$__capsule_hook" EXIT ;;
      0:* | [Ee][Xx][Ii][Tt]:*) builtin trap -- "$__capsule_hook${{__capsule_action#"$__capsule_hook"}}" EXIT ;;
      # Bash would bring these back as this function returns, unless they are set to something.
      ERR:- | DEBUG:- | RETURN:-) builtin trap '' "$__capsule_name" ;;
      # This one would fire as this function returns, so that is when it is set.
      RETURN:*)
        builtin printf -v __capsule_name 'builtin trap -- %q RETURN' "$__capsule_action"
        builtin trap -- "$__capsule_name" RETURN ;;
      *) builtin trap -- "$__capsule_action" "$__capsule_name" || __capsule_failed=1 ;;
    esac
  done
  builtin return "$__capsule_failed"
}}
builtin trap -- "$__capsule_hook" EXIT
"""
# Written before the command runs, when the limits that a shell starts with are not yet known.
BASH_LIMITS = _Template(r"""{ builtin ulimit -Sa; builtin printf '\0'; builtin ulimit -Ha; } >>@@state""")
BASH = Dialect(
    _Template(_BASH_FUNCTIONS),
    _Template(f'. @@script; __capsule_return && :; builtin eval -- "$__capsule_text"; {_HOOK}'),
)

_SH_FUNCTIONS = rf"""
__capsule_hook='{_HOOK}'
__capsule_return() {{ return "$__capsule_status"; }}
__capsule_save() {{
  __capsule_status=$?
  [ "${{__capsule_saved-}}" ] && return "$__capsule_status"
  __capsule_saved=1
  {{
    set +o; set +xv
    command printf '\0%s\0' "$__capsule_status"
    command pwd; command printf '\0'
    command umask; command printf '\0'
    set; command printf '\0'
    export -p; command printf '\0'
    readonly -p; command printf '\0'
    command alias
    command printf '\0%s' "$@" {END}
  }} >>@@state
  return "$__capsule_status"
}}
__capsule_trap() {{
  {{ [ "${{1-}}" != -- ] || shift; }} 2>/dev/null
  trap ${{1+--}} "$@" || return
  case " $* " in *" 0 "* | *" EXIT "* | *" exit "*) ;; *) return 0 ;; esac
  # Only the main shell saves, and a subshell cannot tell itself from that by any variable.
  read -r __capsule_pid __capsule_rest </proc/self/stat
  [ "$__capsule_pid" = $$ ] || return 0
  [ $# -gt 1 ] && [ "$1" != - ] && [ "$1" != 0 ] || set -- ''
  trap -- "$__capsule_hook${{1#"$__capsule_hook"}}" EXIT
}}
trap -- "$__capsule_hook" EXIT
command alias trap=__capsule_trap 2>/dev/null
"""
SH = Dialect(_Template(_SH_FUNCTIONS), _Template(f'. @@script; __capsule_return && :; eval "$__capsule_text"; {_HOOK}'))
