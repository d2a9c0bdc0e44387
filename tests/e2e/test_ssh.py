import getpass
import subprocess

import pytest

from capsule_client import Client, ConnectionFailed
from servers import serving_ssh
from support import BIN, eventually, marker, need, needs_root, out, processes

pytestmark = needs_root


@pytest.fixture
def host(scratch, monkeypatch):
    need("sshd", "ssh")
    with serving_ssh(scratch) as (port, command):
        monkeypatch.setenv("CAPSULE_SSH", command)
        yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"


def test_a_remote_capsule_works_as_a_local_one_even_across_a_restart(own_daemon, host, scratch):
    name = marker()
    (scratch / "f").write_bytes(bytes(3_000_000))
    with Client(f"{host}{own_daemon.socket}") as client:
        capsule = client.start(ends_with_client=True)
        capsule.upload(scratch / "f")
        command = capsule.spawn(["sleep", name])
        own_daemon.restart()
        assert out(capsule, "wc -c <f; cat", input=["in"]) == "3000000\nin"
        assert command.wait(0).status == "running"
    eventually(lambda: not processes("sleep", name))


def test_the_cli_and_its_errors(daemon, host):
    done = subprocess.run(
        [BIN / "capsule", "-H", f"{host}{daemon.socket}", "run", "-c", "cat; exit 3"], input=b"x", capture_output=True
    )
    assert (done.stdout, done.returncode) == (b"x", 3)
    with Client(f"{host}/absent.sock") as client, pytest.raises(ConnectionFailed, match=r"absent\.sock: No such file"):
        client.info()
