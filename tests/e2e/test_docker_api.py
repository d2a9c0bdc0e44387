"""Docker's API, through Docker's own Python client."""

import configparser
import contextlib
import gc
import io
import os
import signal
import socket
import stat
import subprocess
import sys
import tarfile

import docker
import psutil
import pytest
from docker.errors import APIError, BuildError, ImageNotFound, NotFound
from docker.types import Mount

from archives import base_image, link, member, tar
from capsule_client import Mount as CapsuleMount
from support import BIN, ROOT, eventually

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


def server_process():
    (server,) = (child for child in psutil.Process().children() if "docker-api" in child.cmdline())
    return server


def fetch(port, path):
    with socket.create_connection((port["HostIp"], int(port["HostPort"]))) as connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return connection.makefile("rb").read()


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


def test_an_exec_is_refused_with_dockers_statuses(engine):
    box = engine.containers.run("base", IDLE, environment=["A=b"], detach=True)
    assert box.exec_run("sh -c 'echo $A'", environment=["A"]).output == b"b\n"
    assert box.exec_run("true", workdir="/absent").exit_code == 126
    for id in ("0" * 64, "no-digits"):
        with pytest.raises(NotFound, match="No such exec"):
            engine.api.exec_inspect(id)
    late = engine.api.exec_create(box.id, "true")
    box.kill()
    with pytest.raises(APIError, match="409"):
        engine.api.exec_start(late)


def test_detach_keys_leave_the_process_running(engine):
    box = engine.containers.run(
        "base", "sh -c 'stty raw; touch /f; exec cat >/f'", detach=True, stdin_open=True, tty=True
    )
    eventually(lambda: box.exec_run("test -e /f").exit_code == 0)
    with pytest.raises(APIError, match=r"400.*detach keys"):
        box.attach_socket(params={"stdin": 1, "stream": 1, "detachKeys": "ctrl-1"})
    raw = box.attach_socket(params={"stdin": 1, "stream": 1, "detachKeys": "ctrl-x,q"})
    raw._sock.sendall(b"a\x18b\x18")
    eventually(lambda: box.exec_run("cat /f").output == b"a\x18b")
    raw._sock.sendall(b"q")
    assert (raw.readall(), box.exec_run("cat /f").output) == (b"", b"a\x18b")

    id = engine.api.exec_create(box.id, "cat", stdin=True, tty=True)
    raw = engine.api.exec_start(id, tty=True, socket=True)
    raw._sock.sendall(b"\x10\x11")
    assert (raw.readall(), engine.api.exec_inspect(id)["Running"]) == (b"", True)


def test_a_client_that_leaves_a_silent_exec_leaves_no_connection_open(engine):
    box = engine.containers.run("base", IDLE, detach=True)
    server = server_process()
    before = server.num_fds()
    for _ in range(16):
        box.exec_run(IDLE, socket=True).output._sock.shutdown(socket.SHUT_RDWR)
    eventually(lambda: server.num_fds() < before + 16)
    eventually(lambda: len(box.top()["Processes"]) == 17)


def test_containers_are_renamed_and_listed_by_age(engine):
    old, new = (engine.containers.create("base", IDLE, name=name) for name in ("old", "new"))
    assert engine.containers.list(all=True, filters={"before": "new"}) == [old]
    assert engine.containers.list(all=True, filters={"since": "old"}) == [new]
    old.start()
    old.kill()
    with pytest.raises(APIError, match=r"409.*already in use"):
        new.rename("old")
    old.rename("older")
    new.rename("old")
    assert [engine.containers.get(name) for name in ("older", "old")] == [old, new]
    with pytest.raises(NotFound):
        engine.containers.get("new")


def test_inspect_shows_the_settings_in_force(engine):
    engine.images.build(fileobj=io.BytesIO(b'FROM base\nENTRYPOINT ["env"]\nCMD ["hostname"]'), tag="made")
    options = {"log_config": {"config": {"max-file": "3"}}, "network_mode": "none", "detach": True}
    box = engine.containers.run("made", **options)
    box.wait()
    assert (box.attrs["Config"]["Entrypoint"], box.attrs["Config"]["Cmd"]) == (["env"], ["hostname"])
    assert box.attrs["HostConfig"]["LogConfig"] == {"Type": "json-file", "Config": {"max-file": "3"}}
    assert box.logs() == f"{box.short_id}\n".encode()
    with pytest.raises(APIError, match=r"400.*executable file not found"):
        engine.containers.run("base", "absent")


def test_processes_usage_and_changed_files_are_told(engine):
    box = engine.containers.run("base", f"sh -c 'rm /etc/group; touch /new; exec {IDLE}'", detach=True)
    eventually(lambda: [row[-1] for row in box.top()["Processes"]] == [IDLE])
    assert {"Path": "/new", "Kind": 1} in box.diff()
    assert {"Path": "/etc/group", "Kind": 2} in box.diff()
    assert box.stats(stream=False, one_shot=True)["pids_stats"]["current"] == 1
    samples = box.stats(decode=True)
    first, second = next(samples), next(samples)
    assert second["precpu_stats"] == first["cpu_stats"]
    assert second["memory_stats"]["usage"] > 0


def test_a_commit_keeps_the_containers_settings_and_a_build_its_labels(engine):
    odd = 'a "b" $c \\ \n d'
    box = engine.containers.create("base", ["sh", "-c", 'printf %s "$A"'], environment={"A": odd}, labels={"x y": odd})
    image = box.commit("docker.io/library/kept")
    assert (image.tags, image.labels) == (["kept:latest"], {"x y": odd})
    assert engine.containers.run("kept") == odd.encode()
    built, _ = engine.images.build(fileobj=io.BytesIO(b"FROM base\nLABEL a=1 b=1"), labels={"b": odd}, tag="built")
    assert built.labels == {"a": "1", "b": odd}
    assert sorted(each.tags for each in engine.images.list()) == [["base:latest"], ["built:latest"], ["kept:latest"]]


def test_a_tar_is_imported_with_changes(engine):
    engine.api.import_image_from_data(base_image(), "brought", "1", changes=["USER app", 'CMD ["id", "-u"]'])
    assert engine.containers.run("brought:1") == b"1000\n"


def test_what_an_ended_container_uses_is_not_removed(engine):
    box = engine.containers.run("base", "true", volumes=["kept:/v"], detach=True)
    box.wait()
    for remove in (engine.images.get("base").remove, engine.volumes.get("kept").remove):
        with pytest.raises(APIError, match="409"):
            remove()
    assert engine.volumes.list(filters={"dangling": True}) == []
    box.remove()
    assert [each.name for each in engine.volumes.list(filters={"dangling": True})] == ["kept"]


def test_a_prune_removes_only_what_is_unused_and_chosen(engine, client):
    other = client.start(mounts=[CapsuleMount("m", "of-a-capsule")])
    other.terminate()
    for name in ("used", "unused"):
        engine.networks.create(name)
    running = engine.containers.run("base", IDLE, network="used", detach=True)
    spared = engine.containers.create("base", IDLE, labels=["keep"])
    ended = engine.containers.run(
        "base", "cp /bin/busybox /f", mounts=[Mount("/v", "")], volumes=["named:/n"], detach=True
    )
    ended.wait()
    unnamed = ended.commit()
    ended.commit("named", changes=["ENV A=b"])
    assert engine.volumes.prune({"all": True})["VolumesDeleted"] == []

    pruned = engine.containers.prune({"label!": "keep"})
    assert (pruned["ContainersDeleted"], engine.containers.list(all=True)) == ([ended.id], [spared, running])
    assert len(engine.volumes.prune()["VolumesDeleted"]) == 1
    assert engine.volumes.prune({"all": True})["VolumesDeleted"] == ["named"]
    assert engine.networks.prune()["NetworksDeleted"] == ["unused"]
    assert engine.images.prune()["ImagesDeleted"] == [{"Deleted": unnamed.id}]
    assert engine.images.prune({"dangling": False})["SpaceReclaimed"] > 0
    assert [each.tags for each in engine.images.list()] == [["base:latest"]]
    assert other.get().status == "Finished"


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
    saved = b"".join(box.commit("committed", "1", changes=["ENV A=b", 'CMD ["cat", "/f"]']).save(named=True))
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
    assert fetch(port, "/f").endswith(b"hi\n")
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
        ({"links": {"db": "db"}}, "Links"),
        ({"platform": "linux/s390x"}, "s390x"),
        ({"network": "bridge", "networking_config": {"bridge": {"IPAMConfig": {"IPv4Address": "::1"}}}}, "IPv4Address"),
        ({"network": "absent"}, "network absent"),
        ({"mounts": [Mount("/m", "/absent", "bind")]}, "/absent"),
        ({"name": "a b"}, "name"),
    ):
        with pytest.raises(APIError, match=f"400.*{named}"):
            engine.containers.create("base", IDLE, **options)
    made = engine.api.create_container("base", IDLE, host_config=engine.api.create_host_config(cap_add=["SYS_ADMIN"]))
    assert "SYS_ADMIN" in made["Warnings"][0]
    linked = engine.api.create_host_config(links={"db": "db"}, network_mode=engine.networks.create("back").name)
    assert "Links" in engine.api.create_container("base", IDLE, host_config=linked)["Warnings"][0]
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


def test_a_running_container_and_its_clients_outlast_either_process(own_daemon, scratch):
    with own_daemon.client() as client:
        add_base(client, scratch)
    with serving(own_daemon, path := scratch / "docker.sock") as engine:
        box = engine.containers.run("base", "httpd -f -h /etc", ports={80: None}, auto_remove=True, detach=True)
        ports = engine.api.port(box.id, 80)
        script = "echo before; until test -e /go; do sleep 0.01; done; echo after; exit 5"
        id = engine.api.exec_create(box.id, ["sh", "-c", script])["Id"]
        output = engine.api.exec_start(id, stream=True)
        assert next(output) == b"before\n"
        own_daemon.restart()
        box.exec_run("touch /go")
        assert list(output) == [b"after\n"]
    with serving(own_daemon, path) as engine:
        assert (engine.api.exec_inspect(id)["ExitCode"], engine.api.port(box.id, 80)) == (5, ports)
        assert fetch(ports[0], "/group").endswith(b"app:x:1001:\n")
        engine.api.kill(box.id)
        eventually(lambda: engine.api.containers(all=True) == [])


def test_the_units_socket_is_served_when_systemd_passes_it(daemon, scratch):
    (unit := configparser.ConfigParser(interpolation=None)).read(ROOT / "systemd/user/capsuled-docker.service")
    program, *words = unit["Service"]["ExecStart"].split()
    as_systemd = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "sh"]
    argv = [*as_systemd, BIN / os.path.basename(program), "-H", daemon.socket, *words]
    path = scratch / "docker.sock"
    with (
        socket.create_server(str(path), family=socket.AF_UNIX) as listener,
        subprocess.Popen(argv, stdin=listener) as server,
    ):
        try:
            with contextlib.closing(docker.DockerClient(f"unix://{path}")) as engine:
                assert engine.info()["OperatingSystem"] == "capsuled"
        finally:
            server.terminate()
    assert str(server.returncode) == unit["Service"]["SuccessExitStatus"]
    assert path.exists()


def test_a_signal_that_reaches_the_serving_thread_ends_the_server(engine, scratch):
    server = server_process()
    os.kill(next(each.id for each in server.threads() if each.id != server.pid), signal.SIGTERM)
    eventually(lambda: not (scratch / "docker.sock").exists())


def test_one_program_gets_a_socket_of_its_own(daemon):
    program = "import docker, sys; print(docker.from_env().ping()); sys.exit(3)"
    done = daemon.cli("docker-api", "--", sys.executable, "-c", program)
    assert (done.stdout, done.returncode) == ("True\n", 3)
