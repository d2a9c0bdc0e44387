"""The lifecycle's events, a new sandbox on a capsule's files, and frozen commands."""

import concurrent.futures
import socket

import pytest

from capsule_client import CapsuleEnded, Conflict, Mount, SecretMount
from extended_daemon import Events, Freeze, Renew, Thaw
from support import ID_MODES, ROOT, eventually, is_alive, make_tree, marker, need, out, processes, running_daemon

PROGRAM = [str(ROOT / "tests/extended_daemon.py")]
COUNTER = "while :; do echo . >> /tmp/count; sleep 0.002; done"


@pytest.fixture(scope="module", params=ID_MODES)
def module_daemon(request):
    with running_daemon(request.param, program=PROGRAM) as daemon:
        yield daemon


@pytest.fixture
def daemon(module_daemon):
    yield module_daemon
    module_daemon.clear()


def count(capsule):
    return len(capsule.read_file("/tmp/count"))


def start_counting(client, **options):
    capsule = client.start(**options)
    capsule.write_file("/tmp/count", "")
    command = capsule.spawn(COUNTER)
    eventually(lambda: count(capsule))
    return capsule, command


def let_time_pass(client):
    """As long as a neighbour's counter takes to get going."""
    neighbour, _ = start_counting(client)
    eventually(lambda: count(neighbour) > 100)
    neighbour.delete()


def test_each_change_of_state_is_announced_once_and_in_order(client):
    client.call(Events("watched"))
    capsule = client.start(name="watched")
    for call in (Freeze, Thaw, Renew):
        client.call(call(capsule.id))
    capsule.terminate()
    capsule.delete()
    assert client.call(Events("watched")) == [
        *("running", "frozen", "running", "renewing", "running"),
        *("ending", "ended", "deleted"),
    ]


def test_a_new_sandbox_has_all_but_the_processes(client, daemon, scratch):
    make_tree(scratch, {"host": "as it was"}, daemon.uid)
    client.set_secret("token", "hunter2-hunter2")
    capsule = client.start(
        variables={"GREETING": "hello"},
        mounts=[Mount("work", host_path=str(scratch), target="/work", mode="overlay")],
        secret_mounts=[SecretMount("token", "token", variable="TOKEN")],
    )
    out(capsule, "echo kept > /tmp/file; echo changed > /work/host")
    out(capsule, "cd /work; LOCAL=mine; greet() { echo $GREETING $LOCAL; }", shell="main")
    sleeper = capsule.spawn(["sleep", seconds := marker()])
    (process,) = eventually(lambda: processes("sleep", seconds))
    started = capsule.get().date_started

    client.call(Renew(capsule.id))

    assert not is_alive(process)
    assert sleeper.wait().status == "killed"
    assert out(capsule, "cat /tmp/file host; greet", shell="main") == "kept\nchanged\nhello mine\n"
    assert out(capsule, "echo ${#TOKEN}") == "15\n"
    assert "hunter2" not in out(capsule, "echo $TOKEN")
    assert [change.path for change in capsule.diff(mount_name="work")] == ["/work/host"]
    assert (capsule.get().status, capsule.get().date_started) == ("Running", started)


def test_queued_entries_run_in_the_new_sandbox(client, capsule):
    first = capsule.exec("sleep", [seconds := marker()])
    second = capsule.exec("echo second")
    eventually(lambda: processes("sleep", seconds))
    client.call(Renew(capsule.id))
    assert client.command(first.id).wait().status == "killed"
    assert client.command(second.id).wait().stdout == "second\n"


def test_a_forwarded_port_leads_to_the_new_sandbox(client, capsule):
    need("socat")
    address = capsule.forward_port(8000)
    client.call(Renew(capsule.id))
    capsule.spawn(["socat", "TCP-LISTEN:8000,fork,bind=127.0.0.1", "SYSTEM:echo new"])

    def answer():
        with socket.create_connection((address.host, address.port)) as connection:
            return connection.recv(99)

    assert eventually(answer) == b"new\n"


def test_a_renewed_capsule_outlives_the_daemon_and_leaks_nothing(daemon, client, capsule):
    client.call(Renew(capsule.id))
    out(capsule, "true")
    before = daemon.descriptors()
    for _ in range(5):
        client.call(Renew(capsule.id))
    out(capsule, "true")
    eventually(lambda: daemon.descriptors() <= before)
    command = capsule.spawn("read line; echo $line", input=True)
    daemon.restart()
    command.write("after\n")
    assert command.wait().stdout == "after\n"


def test_only_a_running_capsule_is_renewed(client, capsule):
    client.call(Freeze(capsule.id))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        renewing = pool.submit(client.call, Renew(capsule.id))
        let_time_pass(client)
        was_done = renewing.done()
        client.call(Thaw(capsule.id))
        assert not was_done and renewing.result() is None
    capsule.pause()
    with pytest.raises(Conflict, match="frozen"):
        client.call(Renew(capsule.id))
    capsule.kill()
    with pytest.raises(CapsuleEnded):
        client.call(Renew(capsule.id))


def test_frozen_commands_stand_still_while_the_init_answers(client):
    capsule, _ = start_counting(client)
    client.call(Freeze(capsule.id))
    before = count(capsule)
    waiting = capsule.exec("echo late", is_async=True)
    # The init makes the socket for a forwarded connection, which nothing inside accepts.
    address = capsule.forward_port(8000)
    with socket.create_connection((address.host, address.port)) as connection:
        assert connection.recv(1) == b""
    let_time_pass(client)
    assert count(capsule) == before
    assert capsule.get_command(waiting.id, wait_ms=0).exit_code is None

    client.call(Thaw(capsule.id))
    assert client.command(waiting.id).wait().stdout == "late\n"
    eventually(lambda: count(capsule) > before)


def test_a_command_after_a_thaw_is_in_the_capsules_cgroup(client, capsule):
    before = out(capsule, "cat /proc/self/cgroup")
    client.call(Freeze(capsule.id))
    let_time_pass(client)
    client.call(Thaw(capsule.id))
    assert out(capsule, "cat /proc/self/cgroup") == before


def test_the_last_of_overlapping_freezes_thaws(client):
    capsule, _ = start_counting(client)
    for call in (Freeze, Freeze, Thaw):
        client.call(call(capsule.id))
    before = count(capsule)
    let_time_pass(client)
    assert count(capsule) == before
    client.call(Thaw(capsule.id))
    eventually(lambda: count(capsule) > before)


def test_a_frozen_capsule_can_be_killed(client, capsule):
    capsule.spawn(["sleep", seconds := marker()])
    (process,) = eventually(lambda: processes("sleep", seconds))
    client.call(Freeze(capsule.id))
    let_time_pass(client)
    capsule.kill()
    assert not is_alive(process)
    client.call(Thaw(capsule.id))
    assert capsule.get().status == "Killed"


@pytest.mark.parametrize("for_long", [False, True])
def test_the_next_daemon_thaws_what_was_left_frozen(daemon, client, for_long):
    capsule, _ = start_counting(client)
    cgroups = out(capsule, "cat /proc/self/cgroup")
    client.call(Freeze(capsule.id))
    if for_long:
        let_time_pass(client)
    daemon.restart()
    before = count(capsule)
    eventually(lambda: count(capsule) > before)
    assert out(capsule, "cat /proc/self/cgroup") == cgroups
