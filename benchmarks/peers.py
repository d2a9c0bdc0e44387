"""The other ways to run `/bin/true`. Each has the host's `/usr` beneath an otherwise empty root."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import time
from typing import NamedTuple

from capsuled.linux import mounts, process

from .harness import BIN, call

TRUE = "/bin/true"


class Missing(Exception):
    pass


class Peer(NamedTuple):
    open: object
    isolates: bool
    keeps_state: bool
    # The share of its time that a round trip may take, if it isolates.
    most: float = 1 / 3


def program(name):
    if found := shutil.which(name, path=f"{BIN}:{os.environ['PATH']}"):
        return found
    raise Missing(f"{name} is not installed")


def empty_root(bench):
    root = bench.scratch()
    root.chmod(0o755)
    for name in ("usr", "proc", "dev", "sys", "etc", "tmp"):
        (root / name).mkdir()
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    return root


def without_hybrid_cgroups():
    """crun and podman refuse a hybrid host. Run in a child, this hides the v2 tree from that child alone."""
    mounts.unshare_mounts()
    with contextlib.suppress(OSError):
        mounts.umount("/sys/fs/cgroup/unified")


@contextlib.contextmanager
def private_mounts():
    """The same for this thread and its children, so that entering the namespace is not part of any timing."""
    if os.geteuid() != 0:
        raise Missing("it is measured only as root")
    here, directory = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY), os.getcwd()
    without_hybrid_cgroups()
    try:
        yield
    finally:
        process.setns(here, process.CLONE_NEWNS)
        os.chdir(directory)
        os.close(here)


@contextlib.contextmanager
def floor(_bench):
    yield lambda: call(TRUE)


@contextlib.contextmanager
def bubblewrap(bench):
    argv = [program("bwrap"), "--unshare-all", "--overlay-src", empty_root(bench), "--tmp-overlay", "/"]
    argv += ["--overlay-src", "/usr", "--tmp-overlay", "/usr", "--proc", "/proc", "--dev", "/dev", TRUE]
    if subprocess.run(argv, capture_output=True).returncode:
        raise Missing("this bwrap has no overlays, which came with 0.10")
    yield lambda: call(*argv)


@contextlib.contextmanager
def crun(bench):
    bundle, name = bench.scratch(), f"bench-{os.getpid()}"
    base = [program("crun"), "--root", bundle / "state", "--cgroup-manager=disabled"]
    call(*base, "spec", "--bundle", bundle)
    spec = json.loads((bundle / "config.json").read_text())
    spec["root"]["path"] = str(empty_root(bench))
    spec["process"].update(terminal=False, args=["/bin/sleep", "infinity"])
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["type"] != "cgroup"]
    spec["mounts"].append({"destination": "/usr", "source": "/usr", "type": "bind", "options": ["rbind", "ro"]})
    (bundle / "config.json").write_text(json.dumps(spec))
    with private_mounts():
        quiet = {"capture_output": False, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        call(*base, "run", "--detach", "--bundle", bundle, name, **quiet)
        try:
            yield lambda: call(*base, "exec", name, TRUE)
        finally:
            call(*base, "delete", "--force", name)


@contextlib.contextmanager
def _kern(bench, root=None):
    """Yield a way to call kern, and a box's options. It finds no cgroups, since it would write outside its own."""
    argv0, folder = program("kern"), bench.scratch()
    places = {name: str(folder) for name in ("HOME", "XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME")}
    options = ["--rootfs", root] if root else ["--rootfs", empty_root(bench), "-v", "/usr:/usr:ro"]
    with private_mounts():
        mounts.mount("none", "/sys/fs/cgroup", "tmpfs", mounts.MS_RDONLY)
        yield functools.partial(call, argv0, env={"PATH": os.defpath, **places}), options


@contextlib.contextmanager
def kern_box(bench, root=None):
    with _kern(bench, root) as (kern, options):
        yield lambda: kern("box", "peer", "--rm", *options, "--", TRUE)


@contextlib.contextmanager
def kern_exec(bench):
    quiet = {"capture_output": False, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with _kern(bench) as (kern, options):
        kern("box", "peer", "-d", *options, "--", "/bin/sleep", "infinity", **quiet)
        try:
            yield lambda: kern("exec", "peer", "--", TRUE)
        finally:
            kern("stop", "peer")


def podman_argv(folder):
    places = ["--root", folder / "r", "--runroot", folder / "s", "--tmpdir", folder / "t"]
    return [program("podman"), *places, "--cgroup-manager=cgroupfs", "--events-backend=none"]


@contextlib.contextmanager
def podman(bench):
    base = podman_argv(bench.scratch())
    options = ["--cgroups=disabled", "--network=none", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
    with private_mounts():
        root = ["-v", "/usr:/usr:ro", "--rootfs", f"{empty_root(bench)}:O"]
        call(*base, "run", "-d", "--name=peer", *options, *root, "/bin/sleep", "infinity")
        try:
            yield lambda: call(*base, "exec", "peer", TRUE)
        finally:
            call(*base, "rm", "--force", "--time=0", "peer")


PODMAN_SETTINGS = """
[containers]
cgroups = "disabled"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
pids_limit = 0
[network]
network_backend = "netavark"
network_config_dir = "{}/networks"
"""


@contextlib.contextmanager
def podman_service(bench, archive):
    """Yield the variables for a Docker client. The service has its own network and /run, and the image `base`."""
    folder = bench.scratch()
    (folder / "containers.conf").write_text(PODMAN_SETTINGS.format(folder))
    (folder / "cli-plugins").mkdir()
    (folder / "cli-plugins/docker-compose").symlink_to(program("docker-compose"))
    variables = os.environ | {"CONTAINERS_CONF": f"{folder}/containers.conf", "DOCKER_CONFIG": str(folder)}
    variables["DOCKER_HOST"] = f"unix://{folder}/sock"
    setup = 'mount -t tmpfs none /run && ip link set lo up && "$@" import $0 docker.io/library/base && '
    serve = ["sh", "-c", setup + '"$@" system service -t 0 $DOCKER_HOST', archive, *podman_argv(folder)]
    argv = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", *serve]
    with private_mounts(), (folder / "log").open("w") as log:
        service = subprocess.Popen(argv, env=variables, stdout=log, stderr=log)
    try:
        while not (folder / "sock").exists():
            if service.poll() is not None:
                raise Missing(f"podman's service does not start: {(folder / 'log').read_text()}")
            time.sleep(0.05)
        yield variables
    finally:
        service.kill()
        service.wait()


@contextlib.contextmanager
def sandlock(_bench):
    try:
        from sandlock import Sandbox
    except ImportError:
        raise Missing("sandlock is not installed") from None

    def run():
        result = Sandbox(fs_readable=["/usr", "/lib", "/lib64", "/bin"]).run([TRUE])
        if not result.success:
            raise Missing(f"sandlock cannot run here: {result.error}")

    run()
    yield run


@contextlib.contextmanager
def swe_rex(_bench):
    import http.client

    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    token = os.urandom(16).hex()
    argv = [program("swerex-remote"), "--host", "127.0.0.1", "--port", str(port), "--auth-token", token]
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def run():
        headers = {"X-API-Key": token, "Content-Type": "application/json"}
        connection.request("POST", "/execute", json.dumps({"command": [TRUE]}).encode(), headers)
        assert json.load(connection.getresponse())["exit_code"] == 0

    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError):
                    connection.connect()
                    break
                time.sleep(0.1)
            yield run
        finally:
            server.terminate()


FLOOR = "subprocess.run"
PEERS = {
    FLOOR: Peer(floor, isolates=False, keeps_state=False),
    "SWE-ReX execute": Peer(swe_rex, isolates=False, keeps_state=True),
    "bubblewrap": Peer(bubblewrap, isolates=True, keeps_state=False),
    "sandlock": Peer(sandlock, isolates=True, keeps_state=False),
    "crun exec": Peer(crun, isolates=True, keeps_state=True),
    "podman exec": Peer(podman, isolates=True, keeps_state=True),
    "kern exec": Peer(kern_exec, isolates=True, keeps_state=True, most=0.5),
}
# This one is timed only for whole lives.
OTHERS = {
    "kern box": Peer(kern_box, isolates=True, keeps_state=False),
}


@contextlib.contextmanager
def open_peers(bench, *names, **options):
    """The works of those that can run here. The others are reported."""
    with contextlib.ExitStack() as stack:
        works = {}
        for name in names or PEERS:
            try:
                works[name] = stack.enter_context((PEERS | OTHERS)[name].open(bench, **options))
            except Missing as why:
                print(f"| {name} | missing: {why} | | | |", flush=True)
        yield works
