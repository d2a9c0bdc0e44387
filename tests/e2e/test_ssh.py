import contextlib
import getpass
import socket
import subprocess

import pytest

from capsule_client import Client, ConnectionFailed
from support import BIN, eventually, marker, need, needs_root, out, processes

pytestmark = needs_root


@contextlib.contextmanager
def serving_ssh(folder):
    """Gives its port, and the command that logs in to it."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    settings = [f"ListenAddress=127.0.0.1:{port}", f"HostKey={folder}/host", f"AuthorizedKeysFile={folder}/user.pub"]
    settings += ["StrictModes=no", "PidFile=none", "UsePAM=no", "PasswordAuthentication=no"]
    settings += [f'ForceCommand=PATH={BIN}:$PATH sh -c "$SSH_ORIGINAL_COMMAND"']
    own_run = 'mount -t tmpfs -o mode=755 x /run && mkdir /run/sshd && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", own_run, "sh", "/usr/sbin/sshd", "-De", "-f", "/dev/null"]
    with subprocess.Popen([*argv, *(f"-o{each}" for each in settings)], stderr=subprocess.PIPE) as server:
        try:
            server.stderr.readline()
            options = f"-oStrictHostKeyChecking=no -oUserKnownHostsFile={folder}/known -oBatchMode=yes -oLogLevel=ERROR"
            yield port, f"ssh -F /dev/null -i {folder}/user {options}"
        finally:
            server.terminate()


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
