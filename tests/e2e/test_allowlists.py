"""What a capsule reaches through an allowlist, directly and behind a company's proxy."""

import contextlib
import os
import socket
import threading

import dns.message
import dns.rrset
import psutil
import pytest

from capsule_client import Conflict, InvalidParams, Network, SecretMount
from outside import PRIVATE, PUBLIC, new_world
from support import eventually, need, needs_root, out

pytestmark = needs_root


@pytest.fixture(scope="module")
def world():
    with new_world() as world:
        world.plain, world.other, world.secure = world.serve(80), world.serve(8080), world.serve(443, "api.test")
        yield world


@pytest.fixture(scope="module")
def shared_daemon(world):
    return world.start_daemon()


def allowing(client, *entries):
    return client.start(network=Network("allowlist", list(entries)))


def reached(capsule, *targets):
    return [target for target in targets if capsule.run(["curl", "-s", "-m", "20", target]).stdout == "hello\n"]


def test_only_what_is_allowed_is_reached_and_a_wildcard_reaches_nothing_private(client):
    targets = ["api.test", "api.test:8080", "other.test", "open.wild.test", "inner.wild.test", PUBLIC, PRIVATE]
    targets += ["localhost:8080", "192.0.2.2"]
    capsule = allowing(client)
    for entries, expected in {
        (): [],
        ("API.test.",): ["api.test"],
        ("api.test:*",): ["api.test", "api.test:8080"],
        ("*.wild.test",): ["open.wild.test"],
        ("inner.wild.test", PRIVATE, "localhost:8080"): ["inner.wild.test", PRIVATE, "localhost:8080"],
        ("*",): ["api.test", "other.test", "open.wild.test", PUBLIC],
        ("*:*",): ["api.test", "api.test:8080", "other.test", "open.wild.test", PUBLIC],
    }.items():
        capsule.set_network(Network("allowlist", list(entries)))
        assert reached(capsule, *targets) == expected
    assert "proxy" not in out(capsule, "env").lower()


def test_a_server_may_speak_first_and_a_client_may_close_its_half(world, client):
    data = os.urandom(3_000_000)
    capsule = allowing(client, "api.test:22")
    capsule.write_file("data", data)
    with world.listen(22) as server:
        command = capsule.spawn("socat -t 60 - TCP:api.test:22 <data >back")
        with server.accept()[0] as peer, peer.makefile("rb") as stream:
            peer.sendall(b"banner")
            peer.sendall(stream.read()[::-1])
    assert command.wait().exit_code == 0 and capsule.read_file("back") == b"banner" + data[::-1]


def test_no_name_that_is_not_allowed_is_looked_up_outside_and_nothing_but_tcp_leaves(world, client):
    capsule = allowing(client, "*.wild.test", "api.test:9")
    with world.listen(53, socket.SOCK_DGRAM) as names, world.listen(9, socket.SOCK_DGRAM) as datagrams:
        assert reached(capsule, "hidden.leak.test", "nodot") == []
        assert capsule.run("echo x >/dev/udp/api.test/9").exit_code == 1
        capsule.spawn("curl asked.wild.test")
        assert b"asked" in names.recv(512)
        with pytest.raises(BlockingIOError):
            datagrams.recv(1, socket.MSG_DONTWAIT)


def test_junk_for_the_resolver_harms_nothing(client):
    capsule = allowing(client, "api.test")
    capsule.run(
        "for to in /dev/{udp,tcp}/169.254.53.53/53; do for n in 1 12 3000; do head -c $n /dev/urandom >$to; done; done"
    )
    assert out(capsule, "RES_OPTIONS=use-vc curl -sS api.test") == "hello\n"


def test_a_capsules_own_servers_and_hosts_file_are_its_own(client):
    capsule = allowing(client, "api.test")
    out(capsule, "echo 127.0.0.1 shop >>/etc/hosts", elevated=True)
    for port in (80, 53):
        capsule.spawn(f"echo own >index.html; python3 -u -m http.server {port}").expect("Serving")
    assert out(capsule, "curl -sS localhost 0.0.0.0 shop:53 capsule api.test") == "own\n" * 4 + "hello\n"
    with pytest.raises(Conflict, match="port 80"):
        capsule.set_network(Network("allowlist", ["localhost:80"]))
    assert capsule.get().network.allow == ["api.test"] and reached(capsule, "api.test")


def test_connections_are_in_the_audit_and_the_cli_names_the_remedy(daemon, client):
    capsule = allowing(client, "api.test", "*.wild.test", "api.test:81")
    reached(capsule, "api.test", "api.test", "other.test:8080", "inner.wild.test", "api.test:81")
    counted = [(e.descriptor, e.decision, e.connections.count) for e in capsule.audit() if e.connections]
    assert counted == [
        ("connect api.test:80", "allowed", 2),
        ("connect other.test:8080", "blocked", 1),
        ("connect inner.wild.test:80", "blocked", 1),
        ("connect api.test:81", "allowed", 1),
    ]
    said = daemon.cli(
        "run", "--allow", "api.test:81", "-c", "curl -s other.test:8080 other.test api.test:81; true"
    ).stderr
    assert "--allow other.test:8080 would" in said and "--allow other.test would" in said
    assert "api.test:81 failed: Connection refused" in said
    assert "refused" not in daemon.cli("exec", capsule.id, "--", "false").stderr


@pytest.mark.parametrize("entry", ["localhost:*", "[2001:db8::1]", "a:1:*", "*a", "**", "http://a"])
def test_an_entry_that_could_not_work_is_refused(client, entry):
    with pytest.raises(InvalidParams) as raised:
        allowing(client, entry)
    assert entry in str(raised.value) and raised.value.field == "network.allow"


def gateway_of(daemon):
    children = psutil.process_iter(["ppid", "name"])
    wanted = {"ppid": daemon.launcher().pid, "name": "capsuled-gate"}
    return next(child for child in children if child.info == wanted)


def test_what_capsules_send_is_parsed_with_no_privilege_by_a_process_that_is_replaced(daemon, client):
    capsule = allowing(client, "api.test")
    assert reached(capsule, "api.test")
    gateway = gateway_of(daemon)
    with open(f"/proc/{gateway.pid}/status") as file:
        status = dict(line.rstrip("\n").split(":\t", 1) for line in file)
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    assert 0 not in gateway.uids() and os.listdir(f"/proc/{gateway.pid}/root") == []
    assert os.readlink(f"/proc/{gateway.pid}/ns/net") != os.readlink(f"/proc/{daemon.process.pid}/ns/net")
    for helper in daemon.launcher().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if helper.name().startswith("capsuled-"):
                helper.kill()
                eventually(lambda helper=helper: not helper.is_running())
    assert reached(capsule, "api.test") and reached(allowing(client, "localhost:8080"), "localhost:8080")


def test_a_network_that_is_taken_away_leaves_nothing(daemon, client):
    capsule = client.start()
    look = "ip -4 route; ss -Hlntu"
    for _ in range(2):
        capsule.set_network(Network("allowlist", ["api.test", "localhost:8080"]))
        assert len(reached(capsule, "api.test", "localhost:8080")) == 2
        capsule.set_network(Network("none"))
        eventually(lambda: out(capsule, look) == "")


def test_in_the_mode_full_a_large_answer_arrives(world, client):
    need("pasta", "nft")
    addresses = [f"11.0.{high}.{low}" for high in (0, 1) for low in range(1, 101)]

    def answer(query, room):
        response = dns.message.make_response(question := dns.message.from_wire(query), recursion_available=True)
        response.answer.append(dns.rrset.from_text_list(question.question[0].name, 60, "IN", "A", addresses))
        return response.to_wire(max_size=room, prefer_truncation=True)

    def serve():
        # The C library asks again each time that its buffer proves too small.
        while (query := datagrams.recvfrom(512))[0]:
            datagrams.sendto(answer(query[0], 512), query[1])
            with streams.accept()[0] as peer, peer.makefile("rb") as stream:
                whole = answer(stream.read(int.from_bytes(stream.read(2))), 65535)
                peer.sendall(len(whole).to_bytes(2) + whole)

    with world.listen(53, socket.SOCK_DGRAM) as datagrams, world.listen(53) as streams:
        (server := threading.Thread(target=serve, daemon=True)).start()
        client.set_secret("key", "real-value")
        capsule = client.start(
            network=Network("full"), secret_mounts=[SecretMount("key", "key", None, "K", hosts=["api.test"])]
        )
        found = out(capsule, "getent ahostsv4 many.test | cut -d ' ' -f 1 | sort -u")
        datagrams.sendto(b"", ("127.0.0.1", 53))
        server.join()
    assert sorted(found.split()) == sorted(addresses)
    assert out(capsule, f'curl -sS -H "X-Key: $K" https://api.test api.test:8080 {PUBLIC}') == "hello\n" * 3
    assert world.secure.requests[-1][0]["X-Key"] == "real-value"


def test_behind_a_companys_proxy(world):
    url, log = world.start_proxy("ConnectPort 443")
    config = f'[proxy]\nurl = "{url}"\ncaFile = "{world.folder}/ca.pem"\n'
    daemon = world.start_daemon("no_proxy=other.test", config=config)
    with daemon.client() as client:
        capsule = allowing(client, "api.test:*", "other.test:8080", "*.wild.test", "*.corp")
        targets = ["api.test/plain", "https://api.test", "other.test:8080", "open.wild.test"]
        assert reached(capsule, *targets, "inner.wild.test", "wiki.corp", "api.test:8080") == targets
        assert "Proxy-Authorization" not in world.plain.requests[-1][0]
        problems = {each.host: each.problem for each in capsule.connection_problems(600)}
        assert "403" in problems["api.test"] and "private" in problems["inner.wild.test"] + problems["wiki.corp"]
        client.set_secret("key", "real-value")
        capsule.mount_secret(SecretMount("key", "key", variable="K", hosts=["api.test"]))
        out(capsule, 'curl -sS -H "X-Key: $K" https://api.test')
        assert world.secure.requests[-1][0]["X-Key"] == "real-value"
    seen = log.read_text()
    assert "GET http://api.test/plain" in seen and seen.count("CONNECT api.test:443") == 2
    assert not any(name in seen for name in ("other.test", "inner.wild.test", "wiki.corp"))
    assert daemon.files_with("pass-word") == []
