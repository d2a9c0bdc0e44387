"""A real daemon on a scratch folder, and ways to look at the host."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from capsule_client import Client, ConnectionFailed
from capsule_client.wire.descriptors import closing
from capsuled.linux.network import raise_loopback
from capsuled.linux.process import CLONE_NEWNET, setns, unshare
from capsuled.sandbox.cgroups import folder_name, own_cgroups

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
IS_ROOT = os.geteuid() == 0
USER_ID = 4321
needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs root")
# How a daemon can have ids. None is the test's own user.
ID_MODES = [None, "range", "single"] if IS_ROOT else [None]


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            pytest.skip(f"needs {program}")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def processes(*argv):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == list(argv)]


def marker():
    """An argument for `sleep` that no other process has."""
    return f"9{int.from_bytes(os.urandom(4)):010}"


def as_user(ids, uid=USER_ID):
    return [sys.executable, str(ROOT / "tests/as_user.py"), str(uid), ids]


@contextlib.contextmanager
def scratch_folder(owner=None):
    """Unlike pytest's own, other users can reach it."""
    folder = Path(tempfile.mkdtemp(prefix="capsuled-test-"))
    folder.chmod(0o755)
    if owner is not None:
        os.chown(folder, owner, owner)
    try:
        yield folder
    finally:
        # Without root, what capsules made belongs to subordinate ids.
        prefix = [] if IS_ROOT else ["unshare", "--map-root-user", "--map-auto"]
        if subprocess.run(["rm", "-rf", "--one-file-system", folder], capture_output=True).returncode:
            subprocess.run([*prefix, "rm", "-rf", "--one-file-system", folder], check=True)


@contextlib.contextmanager
def acting_as(uid):
    """A connection belongs to whoever makes it."""
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


class Daemon:
    """`ids` is None for the test's own user, else `range` or `single` for one that root makes up."""

    def __init__(self, folder, ids=None, config=""):
        self.folder, self.ids = folder, ids
        self.socket, self.state, self.log = folder / "d.sock", folder / "state", folder / "log"
        self.uid = USER_ID if ids else os.geteuid()
        self.errors_expected = False
        self.prefix = as_user(ids) if ids else []
        self.program = ["-m", "capsuled"]
        self.process = None
        (folder / "config.toml").write_text(config)

    @property
    def argv(self):
        options = ["--socket", self.socket, "--state-dir", self.state, "--config", self.folder / "config.toml"]
        return [*self.prefix, sys.executable, *self.program, *options]

    def launch(self):
        with self.log.open("ab") as log:
            environment = {**os.environ, "ONLY_FOR_THE_DAEMON": "1", "PYTHONDONTWRITEBYTECODE": "1"}
            self.process = subprocess.Popen(
                self.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def start(self):
        self.launch()
        try:
            eventually(self._answers, 60)
        except BaseException:
            self.crash()
            raise

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(ConnectionFailed, FileNotFoundError), self.client(reconnect_seconds=0) as client:
            self.info = client.info()
            return True

    def crash(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.crash()
        self.start()

    def client(self, uid=None, **options):
        """For another uid, it is that user's as long as it makes one call at a time."""
        client = Client(self.socket, **options)
        if uid := uid or (self.ids and self.uid):
            self.socket.chmod(0o666)
            dialer = client.inner._session.dialer
            dialer.dial = acting_as(uid)(dialer.dial)
        return client

    def raw(self):
        return RawConnection(self.socket)

    def cli(self, *words, **options):
        options = {"capture_output": True, "text": True, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run([BIN / "capsule", "-H", self.socket, *map(str, words)], **options)

    def descriptors(self):
        """Without the link, pidfd and memory events of each sandbox, since spares come and go by themselves."""
        inits = 0
        for child in self.launcher().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                inits += child.name() == "capsule-init"
        return psutil.Process(self.process.pid).num_fds() - inits * (3 if self.info.features["memoryLimit"] else 2)

    def peak_memory(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def files_with(self, text):
        found = subprocess.run(
            ["grep", "-rlaF", "-D", "skip", text, self.state, self.log], capture_output=True, text=True
        )
        return found.stdout.split()

    def launcher(self):
        (found,) = (child for child in psutil.Process(self.process.pid).children() if child.name() == "capsuled-launch")
        return found

    def clear(self):
        if self.process.poll() is not None:
            self.start()
        with self.client() as client:
            for capsule in client.capsules():
                client.capsule(capsule.id).delete()
            for image in client.images():
                client.delete_image(image.name, owner=image.owner)

    def reset(self):
        """Leave nothing for the next test to find."""
        self.clear()
        with self.client() as client:
            for volume in client.volumes():
                client.delete_volume(volume.name, owner=volume.owner)
            for network in client.networks():
                client.delete_network(network.name, owner=network.owner)
            for name in client.secrets():
                client.delete_secret(name)

    def stop(self):
        """With no capsule left, nothing else may be."""
        self.clear()
        children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        assert self.process.wait(30) == 0
        eventually(lambda: not any(is_alive(child) for child in children))
        assert not self.socket.exists()
        assert list(self.state.glob("capsules/*")) == []
        assert str(self.folder) not in Path("/proc/self/mountinfo").read_text()
        assert not self.cgroups()
        events = [json.loads(line) for line in self.log.read_text().splitlines()]
        errors = [event for event in events if event["level"] == "error"]
        assert self.errors_expected or not errors, json.dumps(errors)

    def cgroups(self):
        return [path for _, parent in own_cgroups() if (path := Path(parent, folder_name(str(self.state)))).exists()]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def running_daemon(ids=None, config="", program=None):
    with scratch_folder(USER_ID if ids else None) as folder:
        daemon = Daemon(folder, ids, config)
        daemon.program = program or daemon.program
        daemon.start()
        try:
            yield daemon
        finally:
            try:
                daemon.stop()
            finally:
                daemon.crash()


@contextlib.contextmanager
def daemon_after(setup, folder, ids=None):
    """One in a private mount namespace, which this shell text sets up."""
    daemon = Daemon(folder, ids)
    os.chown(folder, daemon.uid, daemon.uid)
    daemon.prefix = ["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh", *daemon.prefix]
    daemon.start()
    try:
        yield daemon
    finally:
        daemon.stop()


class RawConnection:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.lines = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lines.close()
        self.socket.close()

    def send(self, method, number=1, /, **params):
        self.socket.sendall(
            json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode() + b"\n"
        )

    def receive(self):
        return json.loads(self.lines.readline())

    def ask(self, method, /, **params):
        self.send(method, **params)
        return self.receive()

    def say(self, line):
        self.socket.sendall(line + b"\n")
        return self.receive()


def out(capsule, command, **options):
    return capsule.run(command, check=True, **options).stdout


def tree_of(folder):
    """Each path's kind, mode and content."""

    def content(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): (path.lstat().st_mode, content(path)) for path in folder.rglob("*")}


GIT_VARIABLES = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "t"), ("EMAIL", "t@example.invalid"))
}


def on_host(folder, script):
    """What shell text prints, run as the folder's owner and with nobody's git settings."""
    environment = {"PATH": "/usr/local/bin:/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1", **GIT_VARIABLES}
    found = os.stat(folder)
    ids = {"user": found.st_uid, "group": found.st_gid, "extra_groups": []} if IS_ROOT else {}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True, "umask": 0o022, **ids}
    return subprocess.run(["bash", "-ec", script], cwd=folder, check=True, **options).stdout


def make_tree(folder, files, owner=None):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if owner is not None and IS_ROOT:
        subprocess.run(["chown", "-hR", f"{owner}:{owner}", folder], check=True)
    return folder


@contextlib.contextmanager
def own_network():
    """Ray listens on every address, and looks for clouds' services. Here it has only a loopback of its own."""
    with closing(os.open("/proc/thread-self/ns/net", os.O_RDONLY)) as home:
        unshare(CLONE_NEWNET)
        try:
            raise_loopback()
            yield
        finally:
            setns(home, CLONE_NEWNET)
