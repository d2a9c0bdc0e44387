import os
import subprocess

import pytest

from capsule_client import Denied, LimitExceeded, Mount, Network, NotFound, SecretMount
from support import needs_root, running_daemon

pytestmark = needs_root
ONE, OTHER = 4400, 4401


def test_callers_see_only_their_own_and_root_sees_all(daemon, client):
    with daemon.client(ONE) as mine, daemon.client(OTHER) as theirs:
        mine.set_secret("own", "value")
        capsule = mine.start(name="box", mounts=[Mount("v", "own")])
        result = capsule.run("echo private | tee /mnt/v/f")
        capsule.snapshot("own")
        assert theirs.capsules() == theirs.secrets() == theirs.volumes() == theirs.images() == []
        handle, command = theirs.capsule(capsule.id), theirs.command(result.command_id)
        attempts = [
            handle.get,
            handle.kill,
            handle.audit,
            handle.diff,
            handle.fork,
            handle.list_files,
            theirs.capsule("box").get,
        ]
        attempts += [command.wait, command.cancel, command.read, lambda: theirs.delete_volume("own")]
        for attempt in (*attempts, lambda: theirs.start(secret_mounts=[SecretMount("s", "own")])):
            with pytest.raises(NotFound):
                attempt()
        same = theirs.start(id=capsule.id, name="box", mounts=[Mount("v", "own")])
        assert same.run("ls /mnt/v", id=result.command_id).stdout == ""
        assert len(client.capsules()) == 2 and client.command(result.command_id).wait() == result
        mine.delete_secret("own")


def test_output_is_the_callers_to_read_and_nobodys_to_change(daemon):
    def can(uid, action, path):
        return (
            subprocess.run(
                ["sh", "-c", action, "sh", path], user=uid, group=uid, extra_groups=[], capture_output=True
            ).returncode
            == 0
        )

    with daemon.client(ONE) as client:
        result = client.start().run("echo out; echo error >&2")
    for path in (result.stdout_path, result.stderr_path, result.output_path):
        assert [can(uid, 'cat "$1"', path) for uid in (ONE, OTHER)] == [True, False]
        assert not any(can(ONE, action, path) for action in ('echo >>"$1"', 'rm -f "$1"', 'chmod 666 "$1"'))
    assert not any(
        can(ONE, 'ls "$1/" || cat "$1"', daemon.state / name)
        for name in os.listdir(daemon.state)
        if name != "capsuled.sock"
    )


CAPS = """networkModes = ["none"]
[perUser]
capsules = 2
queuedCommands = 3
queuedBytes = 100000
connections = 3
requestsInFlight = 2
memoryBytes = 100000000
"""


def test_each_cap_refuses_one_user_and_not_the_next():
    with running_daemon(config=CAPS) as daemon, daemon.client(ONE) as client, daemon.client(OTHER) as other:
        capsule, _ = client.start(), client.start()
        if daemon.info.features["memoryLimit"]:
            assert capsule.run(["python3", "-c", "b = b'x' * 200_000_000"]).status == "killed"
            assert capsule.get().limits.memory_bytes == 100_000_000
        with pytest.raises(LimitExceeded, match="queuedBytes"):
            capsule.run("true", stdin="x" * 100_001)
        commands = [capsule.spawn("echo up; sleep 99") for _ in range(3)]
        for attempt, key in (
            (client.start, "capsules"),
            (capsule.fork, "capsules"),
            (lambda: capsule.run("true"), "queuedCommands"),
        ):
            with pytest.raises(LimitExceeded, match=f"perUser.{key}"):
                attempt()
        with pytest.raises(Denied, match="networkModes"):
            other.start(network=Network("allowlist"))
        streams = [command.chunks() for command in commands]
        next(streams[0]), next(streams[1])
        with pytest.raises(LimitExceeded, match="requestsInFlight"):
            client.info()
        with daemon.client(ONE) as fourth, pytest.raises(LimitExceeded, match="connections"):
            fourth.info()
        assert other.start().run("true").exit_code == 0
        for stream in streams:
            stream.close()


def test_roots_mount_in_anothers_capsule_gives_that_user_none_of_roots_rights(daemon, client, scratch):
    with daemon.client(ONE) as owner:
        capsule = owner.start()
        client.capsule(capsule.id).mount(Mount("m", host_path=scratch, mode="overlay"))
        capsule.run("touch /mnt/m/x", check=True)
        for attempt in (capsule.fork, lambda: capsule.apply_changes("m")):
            with pytest.raises(Denied):
                attempt()


def test_a_name_is_roots_own_unless_it_gives_the_owner(daemon, client):
    with daemon.client(ONE) as user:
        user.set_secret("theirs", "value")
        capsule = user.start(mounts=[Mount("v", "theirs")])
        capsule.snapshot("theirs")
        capsule.terminate()
        for options in ({"image": "theirs"}, {"secret_mounts": [SecretMount("s", "theirs")]}):
            with pytest.raises(NotFound, match=f"only of uid {ONE}"):
                client.start(**options)
        assert daemon.cli("ls", "-a").stdout.splitlines()[1].startswith(f"{ONE} ")
        for kind, listing in {"secret": user.secrets, "volume": user.volumes, "image": user.images}.items():
            with daemon.client(OTHER) as other, pytest.raises(NotFound, match=f"no {kind} 'theirs';"):
                getattr(other, f"delete_{kind}")("theirs", owner=ONE)
            assert "--owner" in daemon.cli(kind, "rm", "theirs").stderr and "theirs" in str(listing())
            assert daemon.cli(kind, "rm", "--owner", ONE, "theirs").returncode == 0 and "theirs" not in str(listing())
