import hashlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from capsule_client.cli.main import VERBS
from support import (
    BIN,
    IS_ROOT,
    USER_ID,
    as_user,
    eventually,
    is_alive,
    make_tree,
    marker,
    need,
    needs_root,
    processes,
    scratch_folder,
)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--", "sh", "-c", "exit 7"], 7, ""),
        (["-c", "kill -USR1 $$"], 138, ""),
        (["--timeout", "50ms", "sleep", "99"], 124, "time limit"),
        (["/etc/hosts"], 126, "Permission denied"),
        (["--deny", "true*", "true"], 126, "true*"),
        (["absent-program"], 127, "absent-program"),
        (["-u", "absent-user", "true"], 125, "absent-user"),
        (["--timeout", "soon", "true"], 125, "such as 90s"),
        ([], 125, "give either a program"),
    ],
)
def test_run_passes_on_the_exit_status_and_leaves_nothing(daemon, client, words, status, said):
    done = daemon.cli("run", *words)
    assert done.returncode == status and said in done.stderr
    assert client.capsules() == []


def test_words_after_the_program_are_its_own(daemon, capsule):
    assert daemon.cli("run", "echo", "-e", "--", "--json").stdout == "-- --json\n"
    assert daemon.cli("exec", "-e", "A=1", capsule.id, "-e", "B=2", "-c", "echo $A$B").stdout == "12\n"
    assert daemon.cli("exec", capsule.id, "--", "echo", "--", "-t").stdout == "-- -t\n"


def test_bytes_pass_through_exactly(daemon, capsule):
    data = os.urandom(5_000_000)
    done = daemon.cli("exec", capsule.id, "-c", "tee >(sha256sum >&2); wait", input=data, text=False)
    assert done.stdout == data and done.stderr[:64].decode() == hashlib.sha256(data).hexdigest()


def test_a_capsules_life(daemon):
    id = daemon.cli("start", "--name", "box", "-l", "k=v", "-c", "printf '\033[2J'; echo e >&2").stdout.strip()
    assert json.loads(daemon.cli("exec", "--json", "box", "echo", "hi").stdout)["stdout"] == "hi\n"
    assert daemon.cli("ls").stdout.splitlines()[1].split()[:4] == [id[:8], "box", "host", "Running"]
    for verb in ("history", "audit"):
        table = daemon.cli(verb, "box").stdout
        assert "\033" not in table and r"\x1b[2J" in table and len(table.splitlines()) == 3
    first = json.loads(daemon.cli("history", "--json", "box").stdout)[0]["id"]
    logs = daemon.cli("logs", first[:8])
    assert (logs.stdout, logs.stderr) == ("\033[2J", "e\n")
    assert daemon.cli("stop", "box").returncode == 0
    assert (daemon.cli("ls", "-q").stdout, daemon.cli("ls", "-aq", "-l", "k=v").stdout) == ("", f"{id}\n")
    removed = daemon.cli("rm", "absent", "box")
    assert removed.returncode == 125 and "absent" in removed.stderr
    assert json.loads(daemon.cli("ls", "--all", "--json").stdout) == []


def follow(daemon, *words):
    argv = [BIN / "capsule", "-H", daemon.socket, *words]
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_command(daemon, capsule, number):
    name = marker()
    with follow(daemon, "exec", capsule.id, "sleep", name) as cli:
        eventually(lambda: processes("sleep", name))
        cli.send_signal(number)
        assert (cli.wait(), cli.stderr.read()) == (-number if number == signal.SIGINT else 128 + number, b"")
    assert not processes("sleep", name) and capsule.get().status == "Running"


def test_a_closed_pipe_cancels_the_command_quietly(daemon, capsule):
    name = marker()
    with follow(daemon, "exec", capsule.id, "yes", name) as cli:
        cli.stdout.readline()
        cli.stdout.close()
        assert (cli.wait(), cli.stderr.read()) == (141, b"")
    assert not processes("yes", name)


def test_following_and_cancelling_a_detached_command(daemon, capsule):
    id = daemon.cli("exec", "-d", capsule.id, "-c", "echo up; sleep 999").stdout.strip()
    with follow(daemon, "logs", "-f", id) as cli:
        assert cli.stdout.readline() == b"up\n"
        assert daemon.cli("logs", capsule.id).stdout == "up\n"
        assert daemon.cli("cancel", id).returncode == cli.wait() == 0


def test_doctor(any_daemon):
    report = json.loads(any_daemon.cli("doctor", "--json").stdout)
    assert report["problem"] is None
    assert set(report["daemon"]["remedies"]) == {name for name, has in report["daemon"]["features"].items() if not has}


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_help_with_an_example(daemon, verb):
    assert f"examples:\n  capsule {verb}" in daemon.cli(verb, "--help").stdout


def test_a_daemon_is_started_for_a_user_who_has_none():
    with scratch_folder(USER_ID if IS_ROOT else None) as home:
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home / ("long" * 30))}
        environment |= {"PYTHONDONTWRITEBYTECODE": "1", "NOTIFY_SOCKET": str(home / "notify")}
        prefix = [*(as_user("single") if IS_ROOT else []), BIN / "capsule"]
        if os.path.exists("/run/capsuled/capsuled.sock") and not IS_ROOT:
            pytest.skip("the system's daemon would be used")
        argv = [*prefix, "run", "--", "python3", "-c", "print(6 * 7)"]
        make_tree(home, {".config/capsuled.toml": 'policy.deny = ["echo *"]'})
        rivals = [
            subprocess.Popen(argv, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) for _ in range(3)
        ]
        outputs = [rival.communicate()[0] for rival in rivals]
        started = psutil.Process(int((home / ".local/state/capsuled/daemon.lock").read_text()))
        try:
            assert outputs == [b"42\n"] * 3
            assert subprocess.run([*prefix, "run", "-n", "echo", "x"], env=environment).returncode == 126
            assert "NOTIFY_SOCKET" not in started.environ()
            del environment["XDG_RUNTIME_DIR"]
            report = subprocess.run([*prefix, "doctor", "--json"], env=environment, capture_output=True)
            assert json.loads(report.stdout)["daemon"]["pid"] == started.pid
        finally:
            started.terminate()
            eventually(lambda: not is_alive(started))


def test_an_idle_daemon_leaves(scratch):
    argv = [
        sys.executable,
        "-m",
        "capsuled",
        "--socket",
        scratch / "s",
        "--state-dir",
        scratch / "d",
        "--idle-exit",
        "0.2",
    ]
    assert subprocess.run(argv, capture_output=True).returncode == 0
    assert not (scratch / "s").exists()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sna", "snapshot"),
        ("exec --time", "--timeout"),
        ("image im", "import"),
        ("image import --a", "--authfile"),
        ("rm b", "box"),
    ],
)
def test_completion_in_bash(daemon, client, scratch, typed, offered):
    client.start(name="box")
    script = f'eval "$(capsule completion bash)"; COMP_WORDS=(capsule {typed}); COMP_CWORD={len(typed.split())}'
    environment = shell_environment(daemon, scratch)
    done = subprocess.run(
        ["bash", "-c", f'{script}; _capsule; echo "${{COMPREPLY[@]}}"'], env=environment, capture_output=True, text=True
    )
    assert done.stdout == f"{offered}\n"


def shell_environment(daemon, home):
    return {"PATH": f"{BIN}:{os.environ['PATH']}", "CAPSULED_SOCKET": str(daemon.socket), "HOME": str(home)}


@pytest.mark.parametrize(("typed", "offered"), [("sna", "snapshot"), ("exec bo", "box"), ("exec ", "box")])
def test_completion_in_fish(daemon, client, scratch, typed, offered):
    need("fish")
    client.start(name="box")
    argv = ["fish", "-Nc", f"capsule completion fish | source; complete -C 'capsule {typed}'"]
    assert offered in subprocess.check_output(argv, env=shell_environment(daemon, scratch), text=True).split()


def test_completion_in_zsh(daemon, client, scratch):
    need("zsh")
    client.start(name="box")
    (scratch / "keys").write_text("""
        zmodload zsh/zpty; zpty shell zsh -fi
        zpty -w shell 'autoload compinit; compinit -u; source <(capsule completion zsh)'
        zpty -w shell $'capsule insp\\tbo\\t\\C-aprint -l >typed '
        zpty -w shell exit; zpty -r shell >/dev/null
    """)
    subprocess.run(["zsh", "-f", "keys"], cwd=scratch, env=shell_environment(daemon, scratch))
    assert (scratch / "typed").read_text().split() == ["capsule", "inspect", "box"]


def test_changing_a_capsule(daemon, scratch):
    def say(*words, **options):
        done = daemon.cli(*words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (scratch / "f").write_text("host\n")
    say("secret", "set", "token", input="from-standard-input\n")
    say("start", "--name", "box", "-v", "cli-cache:/cache", "--secret", "token:TOKEN")
    name = say("mount", "box", f"{scratch}:/in").strip()
    assert say("exec", "box", "-c", "cat /in/f; echo $TOKEN ${#TOKEN} | tee /cache/out") == "host\n*** 19\n"
    say("unmount", "box", name)
    say("network", "box", "example.com")
    say("cp", "box:/etc/hostname", scratch)
    assert (scratch / "hostname").read_text() == "capsule\n" and say("port", "box", "80").startswith("127.0.0.1:")
    shown = json.loads(say("inspect", "box"))
    assert (shown["network"]["allow"], len(shown["virtualFileSystemMounts"])) == (["example.com"], 1)
    assert "cli-cache" in say("volume", "ls") and say("secret", "ls") == "token\n"
    say("rm", "box")
    say("volume", "rm", "cli-cache")
    say("secret", "rm", "token")


def test_a_device_that_is_no_terminal_is_passed_on(daemon, capsule):
    with open("/dev/zero") as zeros:
        assert daemon.cli("exec", capsule.id, "--", "head", "-c", "3", stdin=zeros).stdout == "\0\0\0"


@pytest.mark.parametrize("command", ["echo hi", "echo hi; sleep 60"])
def test_the_output_limit_has_one_status(daemon, command):
    assert daemon.cli("run", "--output-limit", "0", "-c", command).returncode == 125


@pytest.mark.parametrize("count", ["nan", "inf"])
def test_a_limit_that_is_no_number_is_refused(daemon, count):
    done = daemon.cli("run", "--cpus", count, "true")
    assert done.returncode == 125 and "`cpus` must be a number" in done.stderr


@pytest.mark.parametrize("_attempt", range(4))
def test_deleting_the_capsule_ends_an_exec_as_a_kill(daemon, client, _attempt):
    capsule, seconds = client.start(), marker()
    argv = [BIN / "capsule", "-H", daemon.socket, "exec", capsule.id, "-n", "sleep", seconds]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as running:
        eventually(lambda: processes("sleep", seconds))
        capsule.delete()
        assert "it was deleted" in running.stderr.read() and running.wait() == 137


def test_closed_standard_streams_read_as_empty(daemon, capsule):
    for words in ("ls", f"exec {capsule.id} echo x"):
        done = subprocess.run(f"{BIN}/capsule -H {daemon.socket} {words} <&- >&-", shell=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")


def test_a_detached_command_gets_input_when_asked(daemon, client, capsule):
    id = daemon.cli("exec", "-di", capsule.id, "cat", input="data").stdout.strip()
    assert client.command(id).wait().stdout == "data"


def test_a_copy_goes_through_a_pipe_or_a_link(daemon, capsule, scratch):
    capsule.write_file("f", "data")
    assert daemon.cli("cp", f"{capsule.id}:f", "/dev/stdout").stdout == "data"
    os.mkfifo(scratch / "fifo")
    with open(os.open(scratch / "fifo", os.O_RDONLY | os.O_NONBLOCK)) as fifo:
        capsule.download("f", scratch / "fifo")
        assert fifo.read() == "data"
    with (scratch / "log").open("a") as log:
        daemon.cli("cp", f"{capsule.id}:f", "/dev/stdout", stdout=log, capture_output=False)
        log.write(" and more")
    assert (scratch / "log").read_text() == "data and more"


@needs_root
def test_a_copy_onto_a_mounted_file(daemon, capsule, scratch):
    capsule.write_file("f", "data")
    make_tree(scratch, {"real": "old", "point": ""})
    text = f"mount --bind real point && {BIN}/capsule -H {daemon.socket} cp {capsule.id}:f point"
    subprocess.run(["unshare", "--mount", "sh", "-c", text], cwd=scratch, check=True)
    assert {path.name: path.read_text() for path in scratch.iterdir()} == {"real": "data", "point": ""}


def test_a_mounts_target_may_be_spelled_any_way(daemon, capsule, scratch):
    for given, later in (("/y/", "/y"), ("/y", "/y/"), ("./z", "./z"), ("/workspace/z", ".//z/")):
        assert daemon.cli("mount", capsule.id, f"{scratch}:{given}:overlay").returncode == 0
        assert [daemon.cli(verb, capsule.id, later).stderr for verb in ("apply", "unmount")] == ["", ""]


def test_advice_names_options_and_verbs(daemon, capsule):
    assert "(here, that is --memory, in bytes)" in daemon.cli("run", "-m", "512", "true").stderr
    assert "(here, that is --user)" in daemon.cli("run", "--no-root", "-u", "root", "true").stderr
    assert "`capsule user add`" in daemon.cli("cp", "-u", "absent", f"{capsule.id}:f", ".").stderr


def test_logs_says_when_a_capsule_has_run_nothing(daemon, capsule):
    assert "has run no command" in daemon.cli("logs", capsule.id).stderr


def test_a_patch_names_the_changes_to_a_volumes_overlay(daemon):
    daemon.cli("run", "--name", "kept", "-v", "patched:/x:overlay", "touch", "/x/f")
    result = daemon.cli("diff", "--patch", "kept")
    assert result.stdout == "" and result.stderr.endswith("in an overlay of the volume patched: /x/f\n")
