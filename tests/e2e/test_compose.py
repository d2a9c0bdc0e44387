"""Stacks of services from compose files."""

import json
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest

from archives import base_image
from capsule_client import Unsupported
from capsule_client.compose import ServiceFailed, Stack, load_project
from support import BIN, eventually, make_tree, marker, need, out, processes

SERVE = "echo $$WORD >/tmp/index.html; exec httpd -f -p 80 -h /tmp"
CHECK = {"test": "wget -qO- 127.0.0.1", "interval": "20ms", "retries": 1000}


def service(command="exec sleep 600", **keys):
    return {"image": "base", "command": ["sh", "-c", command], "stop_grace_period": "0s", **keys}


def server(word, **keys):
    return service(SERVE, environment={"WORD": word}, healthcheck=CHECK, **keys)


def after(name, condition="service_healthy"):
    return {name: {"condition": condition}}


@pytest.fixture
def base(client, scratch):
    (scratch / "base.tar").write_bytes(base_image())
    client.import_image("base", scratch / "base.tar")


@pytest.fixture
def stack(client, scratch, base):
    def make(services, copy=False, **sections):
        return Stack(client, load_project({"services": services, **sections}, name="p", folder=scratch), copy=copy)

    yield make
    assert (client.capsules(), client.volumes(), client.networks()) == ([], [], [])


@pytest.fixture
def compose(daemon, scratch, base):
    def run(*words, status=0):
        done = daemon.cli("compose", "-p", "p", *words, cwd=scratch)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr * bool(status)

    return run


def write(folder, services, **sections):
    (folder / "compose.yaml").write_text(json.dumps({"services": services, **sections}))


def test_services_reach_only_those_on_their_networks(stack):
    services = {
        "db": server("rows", networks={"back": {"aliases": ["store"]}}),
        "app": service(networks=["back", "default"], depends_on=after("db"), hostname="front"),
        "visitor": service(),
        "hermit": service(network_mode="none"),
    }
    with stack(services, networks={"back": {"internal": True}}) as up:
        assert out(up.service("app"), "wget -qO- db; wget -qO- store; hostname") == "rows\nrows\nfront\n"
        for name in ("visitor", "hermit"):
            assert up.service(name).run("wget -qO- db").exit_code == 1
        modes = {name: found.network.allow for name, found in up.ps().items()}
        assert modes == {"db": [], "app": ["*:*"], "visitor": ["*:*"], "hermit": []}


def test_copies_share_nothing(stack):
    services = {"db": server("same", volumes=["data:/data"], container_name="db"), "app": service()}
    one, other = (stack(services, copy=True, volumes={"data": None}) for _ in range(2))
    with one, other:
        one.service("db").run("echo changed >/tmp/index.html; touch /data/mine", check=True)
        assert [out(each.service("app"), "wget -qO- db") for each in (one, other)] == ["changed\n", "same\n"]
        assert out(other.service("db"), "ls /data") == ""


def test_independent_services_start_together_and_a_job_comes_first(stack):
    def meet(mine, other):
        return service(f"touch /v/{mine}; until [ -e /v/{other} ]; do sleep 0.01; done", volumes=["v:/v"])

    done = after("a", "service_completed_successfully") | after("b", "service_completed_successfully")
    services = {"a": meet("a", "b"), "b": meet("b", "a"), "last": service("ls /v", volumes=["v:/v"], depends_on=done)}
    with stack(services, copy=True, volumes={"v": None}) as up:
        up.service("last").wait_for_service("ended")
        assert up.logs("last") == "a\nb\n"


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (service("echo no licence; exit 3", healthcheck=CHECK), "ended with the status 3.*\nno licence"),
        (service("echo stuck; sleep 600", healthcheck=CHECK | {"retries": 5}), "is unhealthy.*refused.*\nstuck"),
        (service(entrypoint="absent", healthcheck=CHECK), "could not run.*absent"),
        (service(user="nobody-here"), "could not start.*nobody-here"),
        (service(), "has no health check"),
    ],
)
def test_a_failure_names_the_service_and_leaves_nothing(stack, broken, said):
    services = {"fine": service(volumes=["v:/v", "/anonymous"]), "db": broken, "app": service(depends_on=after("db"))}
    with pytest.raises(ServiceFailed, match=f"the service db {said}"):
        stack(services, volumes={"v": None}).up()


def test_what_cannot_be_honoured_is_refused_before_a_build(stack):
    services = {"a": service(build={"dockerfile_inline": "FROM base\nRUN false"}), "b": service(network_mode="host")}
    with pytest.raises(Unsupported, match=r"services\.b\.network_mode \(host\)"):
        stack(services).up()


def test_mounts_users_and_limits(stack, scratch):
    make_tree(scratch, {"conf/f": "bound\n", "token": "secret\n"})
    keys = {
        "build": {"dockerfile_inline": "FROM base\nRUN mkdir /seeded && echo seed >/seeded/f && chown -R app /seeded"},
        "image": "built",
        "user": "app",
        "working_dir": "/seeded",
        "volumes": ["./conf:/conf:ro", "v:/seeded"],
        "tmpfs": ["/fast:size=1m"],
        "secrets": ["token"],
        "shm_size": "2m",
        "ulimits": {"nofile": 99},
        "extra_hosts": ["far:10.1.2.3"],
    }
    with stack({"a": service(**keys)}, copy=True, volumes={"v": None}, secrets={"token": {"file": "token"}}) as up:
        look = "cat /conf/f f /run/secrets/token; touch new; id -un; ulimit -n; grep -c far /etc/hosts"
        sizes = "df -k /fast /dev/shm | awk 'NR > 1 {print $2}'"
        assert (
            out(up.service("a"), f"set -e; {look}; {sizes}").split() == "bound seed secret app 99 1 1024 2048".split()
        )


def test_a_day_with_the_command_line(compose, client, scratch):
    services = {"web": server("hello", ports=["80"], volumes=["v:/v"]), "job": service("echo one; echo two; exit 4")}
    write(scratch, services, volumes={"v": None})
    compose("up", "-d")
    assert compose("logs", "-f", "--tail", "5", "job") == "job | one\njob | two\n"
    assert compose("logs", "-n", "1", "--no-log-prefix", "job") == "two\n"
    states = [json.loads(line) for line in compose("ps", "-a", "--format", "json").splitlines()]
    assert [(each["Service"], each["State"], each["ExitCode"]) for each in states] == [
        ("job", "exited", 4),
        ("web", "running", 0),
    ]
    compose("exec", "-T", "-e", "A=b", "-w", "/v", "web", "sh", "-c", "echo $A | tee f >/own; exit 5", status=5)
    compose("stop")
    compose("up", "--wait", "web")
    assert compose("exec", "web", "cat", "/own", "/v/f") == "b\nb\n"
    services["web"]["environment"]["WORD"] = "changed"
    write(scratch, services, volumes={"v": None})
    compose("up", "--wait", "web")
    assert compose("exec", "web", "sh", "-c", "wget -qO- web; cat /v/f; test ! -e /own") == "changed\nb\n"
    compose("down")
    assert (client.capsules(), [each.name for each in client.volumes()]) == ([], ["p_v"])
    compose("down", "-v")
    assert client.volumes() == []


def test_up_exits_as_the_chosen_service_did(compose, scratch):
    write(scratch, {"db": server("x"), "tests": service("wget -qO- db; exit 6", depends_on=after("db"))})
    assert "tests | x\n" in compose("up", "--exit-code-from", "tests", status=6)
    assert compose("ps", "-q") == ""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_up_leaves_nothing_running(daemon, client, scratch, base, how):
    mark = marker()
    write(scratch, {"db": service(f"exec sleep {mark}", healthcheck=CHECK), "app": service(depends_on=after("db"))})
    argv = [BIN / "capsule", "-H", daemon.socket, "compose", "up"]
    with subprocess.Popen(argv, cwd=scratch, stderr=subprocess.DEVNULL) as up:
        eventually(lambda: processes("sleep", mark))
        up.send_signal(how)
    eventually(lambda: not processes("sleep", mark))
    assert how == signal.SIGKILL or client.capsules() == []


WEB = """
import http.server, subprocess

class Visits(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        query = "create table if not exists v (n serial); insert into v default values returning n"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(subprocess.check_output(["psql", "-h", "db", "-U", "web", "-qAtc", query, "postgres"]))

http.server.HTTPServer(("", 8000), Visits).serve_forever()
"""
POSTGRES = """
services:
  web:
    image: host
    command: python3 /app/web.py
    volumes: ["./app:/app:ro"]
    ports: ["8000"]
    healthcheck: {test: "bash -c '</dev/tcp/127.0.0.1/8000'", interval: 50ms, retries: 1000}
    depends_on:
      db: {condition: service_healthy}
  db:
    image: host
    environment: {PGDATA: /data/db}
    command: sh -ec '[ -d $$PGDATA ] || $BIN/initdb -N -U web -A trust >/dev/null
      && echo host all all all trust >>$$PGDATA/pg_hba.conf; exec $BIN/postgres -h "*" -k /tmp'
    stop_signal: SIGINT
    volumes: ["data:/data"]
    healthcheck: {test: "$BIN/pg_isready -h localhost", interval: 50ms, retries: 1000}
volumes:
  data:
"""


def test_a_web_application_keeps_its_rows_in_postgresql(any_client, scratch):
    need("psql")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    make_tree(scratch, {"compose.yaml": POSTGRES, "app/web.py": WEB, ".env": f"BIN={programs}"})
    stack = Stack(any_client, load_project(folder=scratch))
    for expected in (b"1\n", b"2\n"):
        with stack, urllib.request.urlopen(f"http://127.0.0.1:{stack.ports['web', 8000].port}") as answer:
            assert answer.read() == expected
    stack.down(volumes=True)
    assert any_client.volumes() == []
