import functools
import random

import pytest

from capsule_client import DeadlineExceeded
from support import out


@pytest.fixture
def sh(capsule):
    return functools.partial(capsule.run, shell="main")


def test_directory_variables_and_functions_carry_over(any_capsule):
    setup = """cd /tmp; export A=1; B=$'two\\nlines '\\'; declare -A M=([k y]=v); L=(1 '2 3'); unset LANG; PATH=/x:$PATH
    shopt -s extglob; umask 077; f() { echo "f$1"; }; export -f f"""
    out(any_capsule, setup, shell="main")
    out(any_capsule, ["true"], shell="main")
    probe = (
        """pwd; umask; echo "$B" ${M[k y]} "${L[1]}" ${LANG-unset} ${PATH%%:*}; bash -c 'f $A${B-}'; ls /proc/self/fd"""
    )
    assert out(any_capsule, probe, shell="main") == "/tmp\n0077\ntwo\nlines ' v 2 3 unset /x\nf1\n0\n1\n2\n3\n"
    assert out(any_capsule, "pwd; echo ${A-unset}", shell="other") == "/workspace\nunset\n"


@pytest.mark.parametrize(
    ("text", "code", "kept"),
    [
        ("A=new; exit 3", 3, "new"),
        ("A=new; set -eu; false; A=never", 1, "new"),
        ("A=new; trap 'echo bye' EXIT", 0, "new"),
        ("A=new; trap 'echo bye' EXIT; exit 3", 3, "new"),
        ("A=new; trap 'exit 4' INT 0; set -e; false", 4, "new"),
        ("A=new; f() { trap : EXIT; trap - EXIT; }; f; : ${UNSET?}", 127, "new"),
        ("A=new; set -o posix; trap : EXIT", 0, "new"),
        ("A=new; (trap : EXIT; A=inner; exit)", 0, "new"),
        ("A=new; cat <<E\nunfinished", 0, "new"),
        ("A=new; exec >/dev/null 2>&1 <&-; set -C; IFS=a", 0, "new"),
        ("A=new; printf() { :; }; declare() { :; }", 0, "new"),
        ("A=new; if then", 2, "old"),
        ("A=new; echo 'unclosed", 2, "old"),
        ("A=new; exec true", 0, "old"),
        ("A=new; kill $$", None, "old"),
    ],
)
def test_no_ending_wedges_a_shell(sh, text, code, kept):
    sh("A=old")
    assert sh(text).exit_code == code
    after = sh('echo "$A"')
    assert (after.stdout, after.stderr) == (f"{kept}\n", "")


def test_a_stopped_command_changes_nothing(sh):
    sh("A=old")
    with pytest.raises(DeadlineExceeded):
        sh("A=new; cd /; trap 'exit 0' TERM; sleep 99 & wait", deadline_ms=200)
    assert sh("echo $A $PWD").stdout == "old /workspace\n"


def test_a_commands_own_variables_are_for_it_alone(sh):
    sh("A=saved")
    assert sh("echo $A $B", variables={"A": "own", "B": "own"}, directory="/tmp").stdout == "own own\n"
    assert sh("echo $A ${B-unset} $PWD").stdout == "saved unset /workspace\n"


def test_tracing_shows_none_of_the_bookkeeping(sh):
    assert sh("set -x; true").stderr == "++ true\n"
    assert sh("trap : EXIT; false").stderr == "++ trap : EXIT\n++ false\n"
    assert sh("echo $?; set +x").stderr == "++ echo 1\n++ set +x\n"


def test_a_lost_directory_fails_one_command_rather_than_running_it_elsewhere(sh):
    sh("mkdir gone; cd gone; rmdir ../gone")
    assert "/workspace/gone" in sh("pwd").stderr
    assert sh("pwd").stdout == "/workspace\n"


def test_commands_of_one_shell_take_turns(capsule):
    commands = [capsule.spawn("N=$((N + 1)); echo $N", shell="main") for _ in range(20)]
    assert [int(command.wait().stdout) for command in commands] == list(range(1, 21))


def test_an_activated_environment_stays_active(sh):
    sh("python3 -m venv --without-pip v && . v/bin/activate", check=True)
    assert sh("command -v python; deactivate").stdout == "/workspace/v/bin/python\n"
    assert sh("echo ${VIRTUAL_ENV-none}").stdout == "none\n"


def test_without_bash_directory_and_variables_carry_over(capsule, sh, feature):
    feature("writableHostImage")
    out(capsule, "rm -f /bin/bash /usr/bin/bash", elevated=True)
    sh("cd /tmp; export A='it'\\''s\n'; B=2", check=True)
    assert sh("""pwd; echo $B; sh -c 'echo "$A${B-}"'""").stdout == "/tmp\n2\nit's\n\n"
    assert sh("set -f; alias hi='echo a b'; trap 'echo bye' EXIT; B=3; exit 1").stdout == "bye\n"
    assert sh("echo $? /* $B; hi").stdout == "1 /* 3\na b\n"


def test_a_program_gets_a_shells_state_and_no_shell(sh):
    sh("mkdir bin; printf '#!/bin/sh\\numask; pwd; echo $A ${B-unset} ${LANG-unset} $C' >bin/tool; chmod +x bin/tool")
    sh("export PATH=$PWD/bin:$PATH A='1 2'; B=own; unset LANG; umask 027; cd /tmp; f() { :; }")
    assert sh(["tool"], variables={"C": "given"}).stdout == "0027\n/tmp\n1 2 unset unset given\n"
    assert [sh([name]).status for name in ("absent", "f")] == ["spawn_failed"] * 2
    assert sh("echo $B ${C-unset}; umask").stdout == "own unset\n0027\n"
    assert sh("umask", shell=None).stdout == "0022\n"


STEPS = [
    "A=x$'\\1\\xff é\\n\"`'", "export A", "export -n A", "unset A", "declare -i N=3", "N+=4", "declare -u U=x", "U+=y",
    "declare -A M", "M[$'k\\n]\"']='v )'", "L+=(1 '2 3')", "unset 'L[0]'", "declare -n R=A", "R=through",
    "readonly C$((${#L[@]}))_$#=1 2>/dev/null || :", "declare -x EMPTY", "export -n LANG", "unset LANG", "LANG=C",
    "IFS=:", "unset IFS", "export BASH_THING=1", "[[ abc =~ (b)c ]]", "getopts ab O -a -b || :", "set -- 1 '2 3' ''",
    "shift || :", "cd /tmp", "cd /usr/lib", "cd - >/dev/null 2>&1 || :", "pushd /etc >/dev/null",
    "popd >/dev/null 2>&1 || :", "umask 027", "umask 077", "ulimit -n 200 2>/dev/null || :", "ulimit -Sn 100",
    "ulimit -St 5000", "ulimit -Sf 100000", "set -o pipefail", "set +o pipefail", "set -u", "set +u", "set -f",
    "set -C", "set +B", "set -a", "set +a", "set -E", "set -o posix", "set +o posix", "shopt -s nullglob",
    "shopt -u sourcepath", "shopt -s nocasematch", "shopt -u extglob",
    "shopt -s extglob\ng() { case ${1-} in @(a|b)) echo ab;; esac; }", "f() { echo f; cat <<E\n}\n$#\nE\n}",
    "export -f f 2>/dev/null || :", "unset -f f", "function cd { builtin cd \"$@\"; }", "printf() { :; }",
    "shopt -s expand_aliases", "shopt -u expand_aliases", "alias echo='echo +'", "alias ll=$'ls \\'\\n'", "unalias -a",
    "false", "(exit 7)", "false | true",
    "export UID", "export POSIXLY_CORRECT=1",
]  # fmt: skip
PROBE = r"""\echo "$?" "$#" "$@"; \shopt -po; \shopt -p; \dirs -l -p; \umask; \ulimit -Sa; \ulimit -Ha; \alias
\declare -p A N U M L R O C0_0 C1_0 C2_3 EMPTY LANG IFS OLDPWD OPTIND BASH_THING BASH_REMATCH 2>/dev/null
\declare -f f g cd printf; \declare -Fx; env | grep -aE '^(A|U|LANG|EMPTY|UID|POSIXLY_CORRECT)=' | sort; \:"""


def one_bash(capsule, steps):
    return capsule.run(["bash"], stdin="\n".join(steps) + "\n").stdout


@pytest.mark.parametrize("seed", range(40))
def test_generated_steps_give_what_one_bash_gives(capsule, sh, seed):
    chance, steps = random.Random(seed), []
    for _ in range(4):
        steps += [*chance.choices(STEPS, k=6), PROBE]
    assert "".join(sh(step).stdout for step in steps) == one_bash(capsule, steps)


def test_errexit_stays_on_and_the_shell_outlives_it(sh):
    sh("set -e")
    assert [sh(text).stdout for text in ("false; echo no", "false && true", "false; echo no", "echo yes")] == [
        *("", "", "", "yes\n")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "trap 'echo $? bye' EXIT; exit 3",
        "trap 'echo one' EXIT; old=$(trap -p EXIT); trap 'echo two' EXIT; eval \"$old\"",
        "trap 'echo no' EXIT; trap EXIT",
        "f() { trap 'echo left' RETURN; echo in; }; f; trap - RETURN; f() { :; }; f",
        "trap 'echo failed' ERR; false; trap - ERR; false; true",
        "trap 'echo got' USR1; kill -USR1 $$; trap -p USR1; trap : NOSUCH 2>/dev/null; echo $?",
        "(trap 'echo inner $?' EXIT; exit 2); echo outer",
    ],
)
def test_traps_act_as_in_any_bash(capsule, sh, text):
    assert sh(text).stdout == capsule.run(text).stdout


def test_a_terminals_name_is_not_hidden_by_an_earlier_command(sh):
    sh("true")
    assert sh("printenv TERM", interactive=True, stdin="", observe=lambda *_: None).stdout == "xterm-256color\r\n"


def test_an_exit_from_a_function_keeps_globals_and_no_locals(sh):
    sh("set -- outer")
    sh("declare -A M=([k]=v); g() { local A=in B=in; exit 1; }; f() { local PATH=/no A=f; C=set; g; }; export A=1; f x")
    assert sh("printenv A; echo ${B-unset} $C $1 ${M[k]}").stdout == "1\nunset set outer v\n"


def test_a_function_that_bash_prints_wrongly_spares_the_others(sh):
    sh("f() { if cat <<E; then\nz () \n{ \nE\necho a; fi; }; function a=b { echo ab; }; z() { echo z; }; zz() { z; }")
    assert [sh("zz; 'a=b'").stdout for _ in range(3)] == ["z\nab\n"] * 3
