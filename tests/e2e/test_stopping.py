import shutil
from pathlib import Path

import pytest

from capsule_client import DeadlineExceeded, Mount
from support import USER_ID, eventually, make_tree, marker, needs_root, out, processes


def test_a_cancel_takes_every_descendant_and_no_other(any_capsule):
    bystander, *escapees = (marker() for _ in range(4))
    out(any_capsule, f"setsid sleep {bystander} >/dev/null 2>&1 &")
    command = any_capsule.spawn(
        f"""echo kept
        setsid sleep {escapees[0]} &
        (env -i setsid sh -c 'trap "" TERM; exec sleep {escapees[1]}' &)
        sh -c 'sleep {escapees[2]}; :'; :""",
        grace_ms=100,
    )
    eventually(lambda: all(processes("sleep", name) for name in escapees))
    result = command.cancel()
    assert [len(processes("sleep", name)) for name in (bystander, *escapees)] == [1, 0, 0, 0]
    assert (result.status, result.exit_code, result.signal, result.stdout) == ("killed", None, "SIGTERM", "kept\n")
    cleanup = result.process_cleanup
    assert (cleanup.root_pid, cleanup.attempted_signals, cleanup.survivor_count) == (
        result.pid,
        ["SIGTERM", "SIGKILL"],
        0,
    )
    assert sorted((child.command_name, child.depth, len(child.signals)) for child in cleanup.reaped_children) == [
        ("sh", 1, 1),
        ("sleep", 1, 1),
        ("sleep", 1, 2),
        ("sleep", 2, 1),
    ]
    assert command.cancel() == result


def test_a_process_whose_main_thread_has_exited_is_found(capsule):
    script = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[999]).start()"
    script += "; print(flush=True); ctypes.CDLL(None).pthread_exit(None)"
    command = capsule.spawn(f"setsid python3 -c '{script}' & wait")
    command.expect("\n")
    eventually(lambda: "Z" in out(capsule, "grep -h ^State /proc/[0-9]*/status || :"))
    assert command.cancel().process_cleanup.reaped_child_count == 1
    assert "python3" not in out(capsule, "cat /proc/[0-9]*/comm")


def test_a_tree_that_keeps_forking_is_stopped(capsule):
    command = capsule.spawn(
        "trap '' TERM; echo go; for i in 1 2 3; do (while :; do (sleep 99 &); done) & done; wait", grace_ms=50
    )
    command.expect("go")
    assert command.cancel().process_cleanup.survivor_count == 0
    assert "sleep" not in out(capsule, "cat /proc/[0-9]*/comm")


def test_a_deadline_raises_with_the_output_written_during_the_grace(capsule):
    with pytest.raises(TimeoutError) as caught:
        capsule.run("trap 'seq 50000; exit 0' TERM; sleep 99 & wait", deadline_ms=500, grace_ms=60_000)
    result = caught.value.result
    assert isinstance(caught.value, DeadlineExceeded)
    assert (result.status, result.timed_out, result.exit_code, result.signal) == ("timed_out", True, None, "SIGTERM")
    assert result.stdout.endswith("\n50000\n")


def test_the_deadline_does_not_count_queueing(capsule):
    capsule.exec("sleep 1.2")
    assert capsule.run("true", deadline_ms=1000).exit_code == 0


def test_leftovers_live_on_and_may_write_until_cancelled(client, any_capsule, any_client):
    name = marker()
    result = any_capsule.run(f"mkfifo go; (read <go; seq 100000; exec sleep {name}) & echo first")
    assert (result.stdout, result.process_cleanup) == ("first\n", None)
    out(any_capsule, "echo >go")
    eventually(lambda: processes("sleep", name))
    for _ in range(80):
        any_capsule.run(["true"])
    assert any_client.command(result.command_id).cancel() == result
    assert not processes("sleep", name)


def test_leftovers_are_killed_on_request(capsule):
    name = marker()
    result = capsule.run(f"setsid sleep {name} & exit 4", kill_leftovers=True)
    assert (result.status, result.exit_code, result.process_cleanup.reaped_child_count) == ("completed", 4, 1)
    assert not processes("sleep", name)


def test_a_command_cancelled_in_the_queue_never_starts(capsule):
    holder, waiting = (
        capsule.spawn("sleep 99", schedule="sequential"),
        capsule.spawn("touch ran", schedule="sequential"),
    )
    assert (waiting.wait(0).status, waiting.describe().command.status) == ("running", "Pending")
    result = waiting.cancel()
    assert (result.status, result.pid, result.signal, result.process_cleanup) == ("killed", None, None, None)
    holder.cancel()
    assert out(capsule, "ls") == ""


@pytest.mark.parametrize("command", ["yes", "head -c 1001 /dev/zero"])
def test_output_past_the_limit_is_never_a_success(client, capsule, command):
    result = capsule.run(command, output_limit_bytes=1000)
    assert (result.status, result.exit_code, result.byte_count) == ("killed", None, 1000)
    assert client.command(result.command_id).describe().end_reason == "outputLimit"
    assert capsule.run("head -c 1000 /dev/zero", output_limit_bytes=1000).exit_code == 0


def test_a_signal_reaches_the_process_group(capsule):
    command = capsule.spawn("trap 'echo caught' USR1; sh -c 'echo ready; exec sleep 99'; echo $?")
    command.expect("ready")
    command.signal("SIGUSR1")
    assert command.wait().stdout == "ready\ncaught\n138\n"


def test_a_process_that_asks_to_be_traced_runs_on(capsule):
    script = (
        "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.system('true'); os.execlp('echo', 'echo', 'on')"
    )
    assert out(capsule, ["python3", "-c", script]) == "on\n"
    script = "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.kill(os.getpid(), 15); print('on')"
    assert capsule.run(["python3", "-c", script]).signal == "SIGTERM"


@needs_root
def test_a_program_that_nobody_inside_may_read_is_stopped_too(capsule, scratch):
    """The kernel hides such a process's namespaces, from the init too."""
    folder = make_tree(scratch / "folder", {"file": ""}, USER_ID)
    Path(shutil.copy("/bin/sleep", folder / "sleep")).chmod(0o711)
    capsule.mount(Mount("m", host_path=folder))
    name, other, sleep = marker(), marker(), "/mnt/m/sleep"
    capsule.spawn([sleep, other])
    command = capsule.spawn(f"({sleep} {name} &); setsid {sleep} {name} & exec {sleep} {name}")
    eventually(lambda: len(processes(sleep, name)) == 3)
    assert command.cancel().signal == "SIGTERM"
    assert (len(processes(sleep, name)), len(processes(sleep, other))) == (0, 1)
