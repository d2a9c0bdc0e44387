import hashlib
import os
import uuid
from pathlib import Path

import pytest

from capsule_client import CapsuleEnded, CommandFailed, Conflict, InvalidParams, NotFound
from support import eventually, marker, out, processes


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (r"printf 'x\r\n\n\0y\376'", "x\r\n\n\0y\ufffd"),
        (r"printf '\360\237'; sleep 0.05; printf '\230\200'", "😀"),
        ("echo one >/dev/stdout; echo two >>/dev/stdout", "one\ntwo\n"),
        ("readlink /proc/self/fd/0", "/dev/null\n"),
        ("ls /proc/self/fd", "0\n1\n2\n3\n"),
        ("grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2", "0000000000000000\n" * 2),
        ("echo $(id -u) $USER $HOME $PWD $(umask) $LANG", "1000 capsule /home/capsule /workspace 0022 C.UTF-8\n"),
        ("echo ${ONLY_FOR_THE_DAEMON-absent}", "absent\n"),
        ("getent hosts $(hostname) localhost | wc -l", "2\n"),
        ("diff <(echo a) <(echo a) && touch /dev/shm/x /tmp/x ~/x && echo fine", "fine\n"),
        ("python3 -c 'import os; print(os.get_blocking(1), os.getsid(0) == os.getpgid(0))'", "True True\n"),
        ("-x 2>/dev/null || echo not an option", "not an option\n"),
        pytest.param(f"wc -c <<'E'\n{'é' * 3_000_000}\nE\nls /proc/self/fd", "6000001\n0\n1\n2\n3\n", id="long"),
    ],
)
def test_shell_text_behaves_as_on_a_host(any_capsule, command, expected):
    assert out(any_capsule, command) == expected


def test_arguments_are_words_whatever_they_hold(any_capsule):
    words = ["", "a b", "$(id)", "'", "\n", "*", "é"]
    expected = "".join(f"<{word}>" for word in words)
    assert out(any_capsule, ["printf", "<%s>", *words]) == expected
    assert any_capsule.get_command(any_capsule.exec("printf '<%s>'\n", words).id).output_standard == expected


def test_real_work_gives_the_same_results_as_outside(any_capsule):
    program = r"#include <stdio.h>\nint main(void) { printf(\"%%d\", 6 * 7); }"
    if any_capsule.run("command -v cc && command -v git").exit_code:
        pytest.skip("needs cc and git")
    assert out(any_capsule, f'printf "{program}" >a.c && cc a.c && ./a.out') == "42"
    git = "git init -q && git add a.c && git -c user.name=t -c user.email=t@localhost commit -qm one"
    git += " && git log --format=%s"
    assert out(any_capsule, git) == "one\n"


@pytest.mark.parametrize(
    ("command", "stdout", "stderr", "combined"),
    [
        ("true", b"", b"", b""),
        ("printf 'a\\nb'", b"a\nb", b"", b"a\nb"),
        ("echo e >&2", b"", b"e\n", b"e\n"),
        ("echo e >&2; sleep 0.05; echo o; sleep 0.05; printf f >&2", b"o\n", b"e\nf", b"e\no\nf"),
    ],
)
def test_files_counts_and_hash_describe_the_same_bytes(any_client, any_capsule, command, stdout, stderr, combined):
    result = any_capsule.run(command)
    paths = [Path(path) for path in (result.stdout_path, result.stderr_path, result.output_path)]
    assert [path.read_bytes() for path in paths] == [stdout, stderr, combined]
    assert not any(path.stat().st_mode & 0o227 for path in paths)
    assert (result.byte_count, result.line_count) == (len(combined), len(combined.splitlines()))
    assert result.output_sha256 == f"sha256:{hashlib.sha256(combined).hexdigest()}"
    handle = any_client.command(result.command_id)
    assert [handle.read(channel) for channel in ("stdout", "stderr", "combined")] == [stdout, stderr, combined]
    assert handle.wait() == result


def test_large_mixed_output_is_kept_whole(capsule):
    result = capsule.run("seq 1500000 & seq 1000000 >&2; wait")
    for path, count in ((result.stdout_path, 1_500_000), (result.stderr_path, 1_000_000)):
        assert Path(path).read_text() == "".join(f"{n}\n" for n in range(1, count + 1))
    assert result.line_count == 2_500_000
    assert result.output_sha256.endswith(hashlib.sha256(Path(result.output_path).read_bytes()).hexdigest())


def test_paths_of_a_running_command_stay_right(capsule):
    command = capsule.spawn("echo a; read; echo b >&2; echo c", input=True)
    command.expect("a")
    early = command.wait(0)
    command.write("\n")
    assert command.wait().stdout_path == early.stdout_path
    assert (Path(early.stdout_path).read_text(), Path(early.stderr_path).read_text()) == ("a\nc\n", "b\n")


def test_large_output_does_not_grow_the_daemon(daemon, capsule):
    before = daemon.peak_memory()
    assert capsule.run("head -c 300000000 /dev/zero").byte_count == 300_000_000
    assert daemon.peak_memory() - before < 50e6


def test_the_tail_counts_characters_and_the_queue_shape_ignores_retain(client, capsule):
    result = capsule.run(["python3", "-c", "print('€' * 70000, end='😀!')"], retain=3)
    entry = client.command(result.command_id).describe().command
    assert result.stdout == "€😀!"
    assert (len(entry.output_standard), entry.output_standard_full_length) == (65536, 70002)
    assert (entry.command, entry.output_error, entry.output_error_full_length) == ("python3", "", None)
    assert capsule.run("echo x", retain=0).stdout == ""


def test_stdin_is_a_pipe_that_never_deadlocks(any_capsule):
    assert out(any_capsule, "test -p /dev/stdin && cat /dev/stdin", stdin="é\0") == "é\0"
    assert out(any_capsule, "seq 50000 >&2; wc -c", stdin="x" * 900_000) == "900000\n"
    assert any_capsule.run("exit 9", stdin="x" * 900_000).exit_code == 9
    assert out(any_capsule, "wc -c", stdin="x" * 20_000_000) == "20000000\n"


def test_exit_codes_and_signals_are_told_apart(capsule):
    seen = [capsule.run(text) for text in ("exit 137", "kill -KILL $$", "kill -RTMIN+2 $$")]
    assert [(r.status, r.exit_code, r.signal) for r in seen] == [
        ("completed", 137, None),
        ("completed", None, "SIGKILL"),
        ("completed", None, "SIGRTMIN+2"),
    ]
    with pytest.raises(CommandFailed, match="exited with code 3\nwhy") as caught:
        capsule.run("echo why >&2; exit 3", check=True)
    assert caught.value.result.exit_code == 3


@pytest.mark.parametrize(
    ("command", "options", "step", "errno", "named"),
    [
        (["absent-program"], {}, "program", "ENOENT", "absent-program"),
        (["/etc/hosts"], {}, "program", "EACCES", "/etc/hosts"),
        (["true"], {"variables": {"PATH": "/nowhere"}}, "program", "ENOENT", "true"),
        (["true", "x" * 200_000], {}, "program", "E2BIG", "true"),
        ("true", {"directory": "absent"}, "directory", "ENOENT", "/workspace/absent"),
        ("true", {"user": "absent-user"}, "user", None, "absent-user"),
    ],
)
def test_a_failed_spawn_says_which_step_failed(any_client, any_capsule, command, options, step, errno, named):
    result = any_capsule.run(command, **options)
    described = any_client.command(result.command_id).describe()
    assert (result.status, result.pid, described.failed_step, described.errno) == ("spawn_failed", None, step, errno)
    assert named in result.stderr
    assert named in described.command.failure_details


def test_variables_and_directories_layer_over_the_capsules(client):
    capsule = client.start(variables={"A": "capsule", "B": "capsule"}, directory="/srv/app")
    assert (
        out(capsule, "mkdir sub; echo $A $B; stat -c '%U %a' .", variables={"B": "own"}) == "capsule own\ncapsule 755\n"
    )
    assert out(capsule, "echo $B; pwd", directory="sub") == "capsule\n/srv/app/sub\n"


def test_other_users(capsule, feature):
    feature("users")
    assert out(capsule, "echo $(id -u) $HOME $USER", elevated=True) == "0 /root root\n"
    assert out(capsule, "id -u; id -G", user=4242) == "4242\n4242\n"
    assert capsule.run("true", directory="/root").status == "spawn_failed"
    with pytest.raises(InvalidParams, match="elevated"):
        capsule.run("true", user="nobody", elevated=True)


def test_usage_is_described(client, capsule):
    result = capsule.run(["python3", "-c", "b = b'x' * 100_000_000; sum(range(3_000_000))"])
    described = client.command(result.command_id).describe()
    assert described.cpu_ms > 0
    assert described.peak_memory_bytes > 100_000_000


def test_a_repeated_id_runs_once_even_after_the_end(client, capsule):
    id = str(uuid.uuid4())
    first = capsule.run("echo x >>log", id=id.upper())
    capsule.run("test $(wc -l <log) = 1", check=True)
    with pytest.raises(Conflict):
        capsule.run("echo x >>log", id=id, variables={"A": "1"})
    with pytest.raises(Conflict):
        client.start().run("echo x >>log", id=id)
    capsule.terminate()
    assert capsule.run("echo x >>log", id=id) == first
    with pytest.raises(CapsuleEnded):
        capsule.run("true")


def test_deleting_a_capsule_removes_its_records_and_output(client, capsule):
    result = capsule.run("echo x")
    capsule.delete()
    assert not os.path.exists(result.output_path)
    for ask in (capsule.get, client.command(result.command_id).wait):
        with pytest.raises(NotFound):
            ask()


def test_no_descriptor_leaks_in_the_daemon_or_the_init(daemon, client, capsule):
    def churn():
        for _ in range(15):
            capsule.run("echo a; echo b >&2", stdin="x")
            capsule.run(["absent"], stdin="x")
            capsule.run("true", interactive=True, stdin="", observe=lambda *_: None)
            capsule.spawn("cat", input=True).cancel()
            client.start().delete()

    name = marker()
    sleeper = capsule.spawn(["sleep", name])
    init = eventually(lambda: processes("sleep", name))[0].parent()
    sleeper.cancel()
    churn()
    before = daemon.descriptors(), init.num_fds() if os.geteuid() == 0 else 0
    churn()
    eventually(lambda: daemon.descriptors() <= before[0] + 4)
    eventually(lambda: os.geteuid() != 0 or init.num_fds() <= before[1] + 4)


def test_a_missing_interpreter_is_named_as_the_cause(capsule):
    capsule.run("echo '#!/no/such/program' >script; chmod +x script", check=True)
    assert "interpreter or its loader is missing" in capsule.run(["./script"]).stderr
    assert "No such file" in capsule.run(["./absent"]).stderr


def test_what_follows_a_flood_on_the_other_stream_comes_last(capsule):
    for size in range(3_000_000, 9_000_000, 700_001):
        result = capsule.run(["python3", "-c", f"import os; os.write(1, bytes({size})); os.write(2, b'done')"])
        assert capsule.command(result.command_id).read(offset=size) == b"done"
