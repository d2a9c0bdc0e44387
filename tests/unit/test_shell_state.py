"""What one command of a named shell passes on to the next, with the host's own shells."""

import os
import subprocess

import pytest

from capsuled.workers.init import shell_scripts
from capsuled.workers.init.shells import Shell, dump_shells, load_shells


class Session:
    """Runs commands in a named shell as the init does, but on the host."""

    def __init__(self, folder, program):
        self.folder = folder
        self.program = program
        self.shell = Shell()
        self.variables = {"PATH": os.defpath, "GIVEN": "given"}

    def run(self, text, **own):
        bash = self.program == "bash"
        state = self.folder / "state"
        state.write_bytes(b"")
        script = self.folder / "script"
        script.write_bytes(os.fsencode(self.shell.script(text, own, str(state), bash=bash)))
        line = (shell_scripts.BASH if bash else shell_scripts.SH).line.substitute(script=script)
        given = self.variables | own
        done = subprocess.run(
            [self.program, "-c", line],
            cwd=self.shell.directory or self.folder,
            env=given,
            umask=self.shell.umask,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self.shell.load(str(state), given, own, bash=bash)
        return os.fsdecode(done.stdout).removesuffix("\n")


@pytest.fixture
def bash(tmp_path):
    return Session(tmp_path, "bash")


@pytest.fixture(params=["bash", "sh"])
def session(request, tmp_path):
    return Session(tmp_path, request.param)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("a=1", 'echo "$a"; printenv a', "1"),
        ("export a=1", "printenv a", "1"),
        ("unset GIVEN", 'echo "${GIVEN-gone}"', "gone"),
        ("cd /usr", "pwd", "/usr"),
        ("umask 027", "umask", "0027"),
        ("(exit 7)", "echo $?", "7"),
        ("set -- 'a b' c", 'echo "$#:$1"', "2:a b"),
        ("set -f", "echo /us*", "/us*"),
        ("a=1; exit 3", 'echo "$? $a"', "3 1"),
        ("set -e; a=1; false; a=2", 'echo "$a"', "1"),
        ("trap 'echo bye' EXIT; a=1; exit", 'echo "$a"', "1"),
        ("a=1; (a=2; exit)", 'echo "$a"', "1"),
    ],
)
def test_state_carries_over(session, first, second, expected):
    session.run(first)
    assert session.run(second) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("f() { echo in f; }", "f", "in f"),
        ("a=(x 'y z'); declare -A m=([k]=v)", 'echo "${a[1]} ${m[k]}"', "y z v"),
        ("declare -i n=2", "n+=3; echo $n", "5"),
        ("shopt -s nullglob", "echo a /no/such*", "a"),
        ("set -o pipefail", "false | true; echo $?", "1"),
        ("ulimit -Sn 100", "ulimit -Sn", "100"),
        ("cd /usr; pushd /etc", "popd >/dev/null; pwd", "/usr"),
        ("a=global; f() { local a=local b=local; exit; }; f", 'echo "$a ${b-unset}"', "global unset"),
    ],
)
def test_the_state_that_only_bash_has_carries_over(bash, first, second, expected):
    bash.run(first)
    bash.run(":")
    assert bash.run(second) == expected


@pytest.mark.parametrize("value", ["two\nlines", "'\"\\$`", "\x01\x1b", "é", "\udcff", '\ndeclare -x B="1"\n', ""])
def test_any_value_carries_over_to_the_shell_and_to_programs(bash, value):
    bash.run('export A="$VALUE"', VALUE=value)
    assert bash.shell.exported["A"] == value
    assert bash.run('printf "%s|%s" "$A" "${B-}"') == f"{value}|"


def test_a_commands_own_variables_win_and_are_for_it_alone(session):
    session.run("export a=saved")
    assert session.run('echo "$a $b"', a="own", b="own") == "own own"
    assert session.run('echo "$a ${b-unset}"') == "saved unset"


def test_a_variable_that_no_command_has_changed_follows_the_capsule(session):
    session.run(":")
    session.variables["GIVEN"] = "later"
    assert session.run('echo "$GIVEN"') == "later"


@pytest.mark.parametrize("ending", ["kill -9 $$", "exec true"])
def test_a_shell_that_ends_without_saving_leaves_the_earlier_state(session, ending):
    session.run("a=1")
    session.run(f"a=2; {ending}")
    assert session.run('echo "$a"') == "1"


@pytest.mark.parametrize("content", [b"", b"\0a\0b", b"\0a\0" + shell_scripts.END.encode()])
def test_a_damaged_state_is_ignored(bash, tmp_path, content):
    bash.run("a=1")
    (tmp_path / "damaged").write_bytes(content)
    bash.shell.load(str(tmp_path / "damaged"), {}, {}, bash=True)
    assert bash.run('echo "$a"') == "1"


def test_a_shell_moves_to_another_init_with_all_of_its_state(bash):
    bash.run(r"cd /usr; umask 027; export a=$'\xff'; f() { echo in f; }; set -- one; ulimit -Sn 100; (exit 7)")
    bash.shell = load_shells(dump_shells({"main": bash.shell}))["main"]
    assert bash.shell.exported["a"] == "\udcff"
    shown = bash.run('echo "$? $PWD $(umask) $a $(f) $1 $(ulimit -Sn)"')
    assert shown == "7 /usr 0027 \udcff in f one 100"
