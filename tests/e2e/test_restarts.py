import concurrent.futures
import contextlib
import hashlib
import os
import random
import select
import socket
import sqlite3
import stat
import subprocess
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest
from test_network import ECHO, ask

from capsule_client import ConnectionFailed, Mount, Network, SecretMount
from capsule_client.wire.descriptors import closing
from capsuled.store.migrations import FORMAT
from servers import serving
from support import IS_ROOT, eventually, is_alive, marker, need, out, processes, running_daemon


@pytest.fixture
def daemon(own_daemon):
    return own_daemon


def in_the_store(daemon, statement):
    with contextlib.closing(sqlite3.connect(daemon.state / "capsuled.db", isolation_level=None)) as store:
        store.execute(statement)


def test_everything_that_a_capsule_had_is_there_afterwards(daemon, client, scratch):
    need("curl")
    (scratch / "page").write_text("page")
    client.set_secret("s", "masked-all-along")
    with serving(scratch) as port:
        network = Network("allowlist", [f"127.0.0.1:{port}"])
        capsule = client.start(
            variables={"A": "1"}, network=network, secret_mounts=[SecretMount("s", "s", variable="S")]
        )
        client.delete_secret("s")
        capsule.spawn(["python3", "-c", ECHO, "127.0.0.1"]).expect("up")
        address = capsule.forward_port(8000)
        out(capsule, "cd /tmp; f() { echo shell; }", shell="main")
        reader = capsule.spawn("cat", input=True, schedule="sequential")
        reader.write("half-masked")
        waiting = capsule.spawn(
            f"echo $A $B $S $PWD $(f) $(cat) $(curl -s http://127.0.0.1:{port}/page)",
            variables={"B": "2"}, stdin="3", shell="main", schedule="sequential",
        )  # fmt: skip
        daemon.restart()
        reader.write("-all-along", close=True)
        assert (reader.wait().stdout, waiting.wait().stdout) == ("half-***", "1 2 *** /tmp shell 3 page\n")
    assert ask(socket.create_connection((address.host, address.port))) == b"cba"


@pytest.mark.parametrize("ids", ["range", "single"] if IS_ROOT else [None])
@pytest.mark.parametrize("lost", ["daemon", "launcher"])
def test_a_rootless_daemon_can_still_enter_its_capsules(ids, lost):
    with running_daemon(ids) as daemon, daemon.client() as client:
        capsule = client.start()
        out(capsule, "echo old >file")
        for name in ("first", "second"):
            if lost == "daemon":
                daemon.restart()
            else:
                launcher = daemon.launcher()
                launcher.kill()
                eventually(lambda launcher=launcher: not is_alive(launcher))
            capsule.mount(Mount(name, name))
            capsule.write_file(f"/mnt/{name}/file", capsule.read_file("file"))
            assert out(client.start(mounts=[Mount("v", name)]), "cat /mnt/v/file") == "old\n"


def test_what_happens_while_the_daemon_is_away(daemon, capsule):
    name, gate = marker(), marker()
    exits = capsule.spawn(f"sleep {gate}; echo last; exit 6")
    fills = capsule.spawn(f"sleep {gate}; seq 500000")
    overdue = capsule.spawn(["sleep", name], deadline_ms=1500)
    eventually(lambda: len(processes("sleep", gate)) == 2)
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    for sleeper in processes("sleep", gate):
        sleeper.terminate()
    eventually(lambda: processes("seq", "500000"))
    daemon.start()
    assert (exits.wait().exit_code, exits.wait().stdout, fills.wait().stdout[-7:]) == (6, "last\n", "500000\n")
    with pytest.raises(TimeoutError):
        overdue.wait()
    assert not processes("sleep", name)


def stop_with_bytes_on_their_way(process):
    """Only the pipe that a flood passes through has bytes while the daemon holds its writing end."""
    for _ in range(20):
        process.suspend()
        eventually(lambda: all(psutil.Process(each.id).status() == psutil.STATUS_STOPPED for each in process.threads()))
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if link.is_fifo() and link.lstat().st_mode & stat.S_IWUSR:
                with closing(os.open(link, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
                    if select.select([pipe], [], [], 0)[0]:
                        return True
        process.resume()
    return False


def test_a_flood_is_whole_wherever_a_kill_finds_it(daemon, capsule):
    block = random.Random(0).randbytes(1_000_003)
    capsule.write_file("block", block)
    script = "while [ ! -e enough ]; do cat block; done"
    command = capsule.spawn(script, output_limit_bytes=2**33)
    eventually(lambda: stop_with_bytes_on_their_way(psutil.Process(daemon.process.pid)))
    daemon.restart()
    capsule.write_file("enough", "")
    result = command.wait()
    with open(result.output_path, "rb") as file:
        assert all(piece == block for piece in iter(lambda: file.read(len(block)), b""))
        assert (result.exit_code, result.byte_count) == (0, file.tell())


def test_the_cli_carries_on(daemon, capsule):
    name = marker()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(
            daemon.cli, "exec", capsule.id, "-c", f"echo a; sleep {name} & wait; cat; exit 3", input="b"
        )
        (sleeper,) = eventually(lambda: processes("sleep", name))
        daemon.restart()
        sleeper.kill()
    assert (running.result().stdout, running.result().returncode) == ("a\nb", 3)


def test_a_dead_launcher_is_replaced(daemon, client, capsule):
    daemon.launcher().kill()
    assert out(client.start(), "echo new") + out(capsule, "echo old") == "new\nold\n"


@pytest.mark.parametrize("when", ["watched", "away", "reboot"])
def test_a_dead_init_ends_its_capsule_and_keeps_its_files(daemon, capsule, when):
    name = marker()
    running = capsule.spawn(f"echo kept | tee f; exec sleep {name}", schedule="sequential")
    waiting = capsule.exec("true")
    running.expect("kept")
    (sleeper,) = eventually(lambda: processes("sleep", name))
    if when != "watched":
        daemon.crash()
    sleeper.parent().kill()
    eventually(lambda: not processes("sleep", name))
    if when == "reboot":
        in_the_store(
            daemon, "UPDATE capsules SET record = CAST(json_set(CAST(record AS TEXT), '$.boot_id', 'x') AS BLOB)"
        )
    if when != "watched":
        daemon.start()
    ended = capsule.wait()
    assert (ended.status, ended.failure_details) == (
        "Error",
        "the host was restarted" if when == "reboot" else "its init was killed",
    )
    assert (running.wait().status, running.wait().stdout, capsule.read_file("f")) == ("killed", "kept\n", b"kept\n")
    assert capsule.get_command(waiting.id).status == "AbortedOnTermination"


def test_a_daemon_that_is_stopping_makes_no_spare(daemon, client):
    """It stops only once the trash is empty, and the starts that come until then would ask for spares."""
    capsule = client.start()
    out(capsule, "seq 30000 | xargs touch")
    capsule.delete()
    daemon.process.terminate()
    eventually(lambda: not daemon.socket.exists())
    client.inner._session.reconnect_seconds = 0
    with contextlib.suppress(ConnectionFailed):
        for _ in range(3):
            client.start().delete()
    assert daemon.process.wait() == 0
    assert (os.listdir(daemon.state / "capsules"), daemon.cgroups()) == ([], [])


def test_a_store_from_a_later_version_is_left_alone(daemon):
    daemon.crash()
    in_the_store(daemon, "PRAGMA user_version = 99")
    refused = subprocess.run(daemon.argv, capture_output=True, text=True)
    in_the_store(daemon, f"PRAGMA user_version = {FORMAT}")
    assert refused.returncode == 1 and "format 99" in refused.stderr


class Load:
    """Mixed work in one capsule, each piece of which checks its own result."""

    def __init__(self, client, seed):
        self.client, self.chance, self.count = client, random.Random(seed), 0
        self.capsule = client.start(secret_mounts=[SecretMount("s", "s", variable="S")] * (seed % 2))
        self.masked = seed % 2

    def numbered(self, text):
        self.count += 1
        return f"echo {self.count} >>log; {text}"

    def plain(self):
        lines, code, seen = self.chance.choice([0, 1, 1000, 60_000]), self.chance.randrange(256), []
        text = self.numbered(f"seq {lines}; echo $S $A >&2; exit {code}")
        result = self.capsule.run(
            text, variables={"A": "a"}, observe=lambda channel, text: seen.append((channel, text))
        )
        expected = "".join(f"{n}\n" for n in range(1, lines + 1)), "*** a\n" if self.masked else "a\n"
        assert (
            tuple("".join(text for which, text in seen if which == channel) for channel in ("stdout", "stderr"))
            == expected
        )
        assert result.output_sha256[7:] == hashlib.sha256("".join(text for _, text in seen).encode()).hexdigest()
        assert (result.exit_code, result.stdout) == (code, expected[0][-65536:])

    def burst(self):
        options = {"schedule": "sequential", "shell": "main"}
        commands = [
            self.capsule.spawn(self.numbered("echo $V $(cat)"), variables={"V": str(n)}, stdin="in", **options)
            for n in range(6)
        ]
        assert [command.wait().stdout for command in commands] == [f"{n} in\n" for n in range(6)]

    def piped(self):
        pieces = [self.chance.randbytes(50_000) for _ in range(6)]
        assert (
            out(self.capsule, self.numbered("sha256sum"), input=pieces)[:64]
            == hashlib.sha256(b"".join(pieces)).hexdigest()
        )

    def cancelled(self):
        command = self.capsule.spawn(
            self.numbered("echo up; sleep 999 & wait"), schedule="sequential", interactive=True
        )
        command.expect("up", timeout=100)
        assert (command.cancel().status, command.wait().stdout) == ("killed", "up\r\n")

    def operation(self):
        self.capsule.mount(Mount("v", "crash"))
        self.capsule.write_file("/mnt/v/" + self.capsule.id, str(self.count))
        assert self.capsule.read_file("/mnt/v/" + self.capsule.id) == b"%d" % self.count
        self.capsule.unmount("v")

    def another_capsule(self):
        other = self.capsule.fork()[0] if self.chance.random() < 0.3 else self.client.start()
        with other:
            assert out(other, "echo x >>once; cat once") == "x\n"
        assert other.get().status == "Finished"
        other.delete()

    def run(self, stop):
        try:
            while not stop.is_set():
                self.chance.choice(
                    [self.plain] * 4 + [self.burst, self.piped, self.cancelled, self.operation, self.another_capsule]
                )()
        finally:
            stop.set()
        assert self.capsule.read_file("log").split() == [b"%d" % n for n in range(1, self.count + 1)]


@pytest.mark.timeout(3000)
def test_random_kills_lose_nothing_and_repeat_nothing(daemon, client):
    """`CRASH_KILLS=200 pytest -k random_kills -s` is the long run."""
    kills, seed = int(os.environ.get("CRASH_KILLS", "12")), int(os.environ.get("CRASH_SEED", "0"))
    client.set_secret("s", "a-secret-to-mask")
    chance, stop = random.Random(seed), threading.Event()
    loads = [Load(client, 10 * seed + number) for number in range(4)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        working = [pool.submit(load.run, stop) for load in loads]
        for _ in range(kills):
            if stop.wait(chance.uniform(0, 1.2)):
                break
            daemon.crash()
            if chance.random() < 0.2:
                # Also during recovery itself.
                daemon.launch()
                time.sleep(chance.uniform(0.1, 0.4))
                daemon.crash()
            daemon.start()
        stop.set()
    for each in working:
        each.result()
    assert {capsule.id for capsule in client.capsules()} == {load.capsule.id for load in loads}
    print(f"{kills} kills, {sum(load.count for load in loads)} commands")


def test_a_restart_changes_neither_order_nor_outcomes(daemon, capsule):
    out(capsule, "mkfifo f")
    first = capsule.spawn("read", shell="x", input=True)
    capsule.spawn("echo second >f", shell="x")
    third = capsule.spawn("cat f", schedule="sequential")
    unmount = capsule.unmount("absent", wait=False)
    daemon.restart()
    first.write("\n")
    assert (third.wait().stdout, capsule.get_command(unmount.id).status) == ("second\n", "Error")


def test_a_start_can_be_repeated_after_a_daemon_died_while_undoing_it(daemon, client):
    id = str(uuid.uuid4())
    client.start(id=id).kill()
    daemon.crash()
    in_the_store(daemon, "UPDATE capsules SET record = CAST(json_remove(CAST(record AS TEXT), '$.started') AS BLOB)")
    daemon.start()
    assert client.capsules() == []
    assert out(client.start(id=id), "echo up") == "up\n"


def test_a_start_just_after_a_restart_has_the_hosts_files_and_so_has_a_later_one(daemon, client, capsule):
    look = "cat /etc/passwd /etc/os-release"
    expected = out(capsule, look)
    daemon.restart()
    early = client.start()
    capsule.delete()
    assert [out(each, look) for each in (early, client.start())] == [expected] * 2
