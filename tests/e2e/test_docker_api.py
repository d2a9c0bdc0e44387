"""Docker's API, through Docker's own Python client."""

import contextlib
import gc
import io
import socket
import stat
import subprocess
import sys
import tarfile

import docker
import pytest
from docker.errors import APIError, BuildError, ImageNotFound, NotFound

from archives import base_image, link, member, tar
from support import BIN, eventually

# The client leaves its raw sockets to the garbage collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
IDLE = "sleep 600"


@pytest.fixture(scope="module", autouse=True)
def sockets_collected():
    yield
    gc.collect()


@contextlib.contextmanager
def serving(daemon, path):
    argv = [BIN / "capsule", "-H", daemon.socket, "docker-api", "--listen", path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == f"export DOCKER_HOST=unix://{path}\n"
            with contextlib.closing(docker.DockerClient(f"unix://{path}")) as engine:
                yield engine
        finally:
            server.terminate()
        assert server.stderr.read() == ""
    assert not path.exists()


def add_base(client, scratch):
    (scratch / "base.tar").write_bytes(base_image())
    client.import_image("base", scratch / "base.tar")


@pytest.fixture
def engine(daemon, client, scratch):
    add_base(client, scratch)
    with serving(daemon, scratch / "docker.sock") as engine:
        yield engine


def test_a_containers_life(engine):
    box = engine.containers.create(
        "base", ["sh", "-c", f"cat /given; echo $A >&2; exec {IDLE}"], environment=["A=b"], name="box"
    )
    box.put_archive("/", tar(member("given", b"one\ntwo\n")))
    assert (box.status, box.logs(), engine.containers.list()) == ("created", b"", [])
    box.start()
    eventually(lambda: box.logs(stdout=False) == b"b\n")
    assert (box.logs(), box.logs(tail=2), box.logs(tail=0)) == (b"one\ntwo\nb\n", b"two\nb\n", b"")
    for step, status in (
        (box.pause, "paused"),
        (box.unpause, "running"),
        (box.restart, "running"),
        (box.kill, "exited"),
    ):
        step()
        assert engine.containers.get(box.short_id).status == status
    assert box.wait()["StatusCode"] == 137
    with pytest.raises(APIError, match=r"409.*already in use"):
        engine.containers.create("base", IDLE, name="box")
    with pytest.raises(APIError, match=r"409.*not running"):
        box.exec_run("true")
    box.remove()
    with pytest.raises(NotFound):
        engine.containers.get("box")


def test_exec_with_input_and_a_terminal(engine):
    box = engine.containers.run("base", IDLE, detach=True)
    done = box.exec_run(
        ["sh", "-c", "id -u; pwd; echo $A >&2; exit 3"], user="app", workdir="/tmp", environment=["A=b"], demux=True
    )
    assert done == (3, (b"1000\n/tmp\n", b"b\n"))
    assert box.exec_run("sh -c 'test -t 1 && echo yes'", tty=True) == (0, b"yes\r\n")
    assert box.exec_run("absent").exit_code == 127
    raw = box.exec_run("wc -c", stdin=True, socket=True).output
    raw._sock.sendall(bytes(300_000))
    raw._sock.shutdown(socket.SHUT_WR)
    assert raw.readall() == b"\1\0\0\0\0\0\0\a300000\n"


def test_archives_keep_modes_and_links_and_stay_within(engine, scratch):
    box = engine.containers.create("base", IDLE)
    box.put_archive("/tmp", tar(member("d/f", b"x", mode=0o640), link("d/l", "/etc/passwd")))
    pieces, found = box.get_archive("/tmp/d")
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as archive:
        facts = archive.getmember("d/f").mode, archive.getmember("d/l").linkname
    assert (found["name"], *facts) == ("d", 0o640, "/etc/passwd")
    with pytest.raises(APIError, match="400"):
        box.put_archive("/tmp", tar(link("out", str(scratch)), member("out/escaped", b"x")))
    assert not (scratch / "escaped").exists()


def test_images_are_built_committed_saved_and_loaded(engine):
    image, _ = engine.images.build(fileobj=io.BytesIO(b'FROM base\nLABEL a=b\nCMD ["cat", "/f"]'), tag="made")
    assert [each.tags for each in engine.images.list(filters={"label": "a=b"})] == [["made:latest"]]
    box = engine.containers.run(image.short_id, "sh -c 'echo kept >/f'", detach=True)
    box.wait()
    saved = b"".join(box.commit("committed", "1", changes=["ENV A=b"]).save(named=True))
    engine.images.remove("committed:1")
    with pytest.raises(ImageNotFound):
        engine.images.get("committed:1")
    (loaded,) = engine.images.load(saved)
    assert "A=b" in loaded.attrs["Config"]["Env"]
    assert engine.containers.run(loaded.id, remove=True) == b"kept\n"
    with pytest.raises(BuildError, match="said"):
        engine.images.build(fileobj=io.BytesIO(b"FROM base\nRUN echo said; false"))


def test_networks_volumes_ports_and_health(engine, client):
    network, volume = engine.networks.create("back", internal=True), engine.volumes.create("v", labels={"a": "b"})
    check = {"test": "wget -qO- 127.0.0.1/f", "interval": 20_000_000, "retries": 1000}
    options = {"network": "back", "volumes": ["v:/v"], "ports": {80: None}, "healthcheck": check, "name": "web"}
    web = engine.containers.run("base", "sh -c 'echo hi >/v/f; exec httpd -f -h /v'", detach=True, **options)
    eventually(lambda: engine.containers.get("web").health == "healthy")
    (port,) = engine.api.port("web", 80)
    with socket.create_connection((port["HostIp"], int(port["HostPort"]))) as connection:
        connection.sendall(b"GET /f HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"hi\n")
    visitor = engine.containers.run("base", IDLE, detach=True, network_mode="none")
    network.connect(visitor)
    assert visitor.exec_run("wget -qO- web/f").output == b"hi\n"
    assert [each.network.mode for each in client.capsules()] == ["none", "none"]
    assert [each.name for each in engine.volumes.list(filters={"label": "a"})] == ["v"]
    for each in (web, visitor):
        each.remove(force=True)
    network.remove()
    volume.remove()


def test_what_is_refused_dropped_or_missing_is_named(engine):
    for options, named in (
        ({"privileged": True}, "Privileged"),
        ({"pid_mode": "host", "devices": ["/dev/kvm"]}, "Devices, PidMode=host"),
        ({"volumes": ["/var/run/docker.sock:/s"]}, "docker.sock"),
    ):
        with pytest.raises(APIError, match=f"400.*{named}"):
            engine.containers.create("base", IDLE, **options)
    made = engine.api.create_container("base", IDLE, host_config=engine.api.create_host_config(cap_add=["SYS_ADMIN"]))
    assert "SYS_ADMIN" in made["Warnings"][0]
    with pytest.raises(APIError, match=r"501.*does not implement GET .*/secrets"):
        engine.secrets.list()


def test_events_and_removal_at_the_end(engine):
    events = engine.events(decode=True, filters={"label": "job"})
    engine.containers.run("base", "sh -c 'exit 4'", labels={"job": "7"}, detach=True, auto_remove=True)
    seen = [next(events) for _ in range(4)]
    assert [each["Action"] for each in seen] == ["create", "start", "die", "destroy"]
    assert seen[2]["Actor"]["Attributes"]["exitCode"] == "4"


def test_a_restart_of_both_loses_no_container(own_daemon, scratch):
    with own_daemon.client() as client:
        add_base(client, scratch)
    with serving(own_daemon, path := scratch / "docker.sock") as engine:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        engine.containers.create("base", "sh -c 'echo $A'", environment=["A=kept"], name="box")
    for said in (b"kept\n", b"kept\nkept\n"):
        own_daemon.restart()
        with serving(own_daemon, path) as engine:
            (box := engine.containers.get("box")).start()
            assert (box.wait()["StatusCode"], box.logs()) == (0, said)


def test_one_program_gets_a_socket_of_its_own(daemon):
    program = "import docker, sys; print(docker.from_env().ping()); sys.exit(3)"
    done = daemon.cli("docker-api", "--", sys.executable, "-c", program)
    assert (done.stdout, done.returncode) == ("True\n", 3)
