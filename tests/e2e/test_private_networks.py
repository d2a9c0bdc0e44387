"""Capsules that reach each other."""

import pytest

from capsule_client import Conflict, InvalidParams, Membership, Network, NotFound
from servers import serving
from support import USER_ID, eventually, need, needs_root, out

SERVER = """import socket, threading
def streams():
    while True:
        with listener.accept()[0] as peer: peer.sendall(socket.gethostname().encode() + b"\\n")
listener = socket.create_server(("", 80))
threading.Thread(target=streams).start()
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("", 53))
print("up", flush=True)
while True:
    datagrams.sendto(*datagrams.recvfrom(99))"""


def member(client, network, *aliases, **options):
    return client.start(network=Network("none", join=[Membership(network, list(aliases))]), **options)


def server(client, network, *aliases, **options):
    capsule = member(client, network, *aliases, **options)
    capsule.spawn(["python3", "-c", SERVER], schedule="immediate").expect("up")
    return capsule


def ask(capsule, name):
    return capsule.run(f"cat </dev/tcp/{name}/80").stdout.strip()


def test_members_reach_each_other_by_name_on_tcp_and_udp_and_no_others_do(any_client):
    server(any_client, "task", "db", "DB.Internal", name="first", hostname="one")
    server(any_client, "other", "db", hostname="two")
    inside, outside = member(any_client, "task"), member(any_client, "other")
    assert [ask(inside, name) for name in ("db", "db.internal", "first", "one", "two")] == ["one"] * 4 + [""]
    assert out(inside, "exec 3<>/dev/udp/db/53; echo back >&3; head -c 5 <&3") == "back\n"
    address = out(inside, "getent hosts db").split()[0]
    assert [ask(outside, name) for name in ("db", "first", address)] == ["two", "", ""]


@needs_root
def test_networks_of_one_name_are_each_users_own(daemon, client):
    server(client, "task", "db", hostname="roots")
    address = client.networks()[0].members[0].address
    with daemon.client(USER_ID) as user:
        theirs = member(user, "task")
        assert ask(theirs, "db") == ask(theirs, address) == ""
        assert [len(each.members) for each in user.networks()] == [1]


def test_a_network_adds_no_way_out(client, scratch):
    need("curl")
    with serving(scratch) as port:
        allowed = client.start(network=Network("allowlist", [f"localhost:{port}"], [Membership("task", ["gate"])]))
        other = member(client, "task")
        assert allowed.run(f"curl localhost:{port}").exit_code == 0
        assert other.run(f"curl localhost:{port} || curl gate:{port}").exit_code
        assert out(allowed, "cat /proc/sys/net/ipv4/ip_forward") == "0\n"


def test_a_network_comes_and_goes_with_its_members_unless_it_was_made_by_name(daemon, client):
    first = member(client, "passing")
    made = client.create_network("kept", {"run": "7"})
    assert client.create_network("kept", {"run": "7"}) == made == client.networks({"run": "7"})[0]
    second = member(client, "kept")
    for refused in (lambda: client.delete_network("kept"), lambda: client.create_network("kept")):
        with pytest.raises(Conflict):
            refused()
    assert [line.split()[:3] for line in daemon.cli("net", "ls").stdout.splitlines()[1:]] == [
        ["kept", "1", "yes"],
        ["passing", "1", "no"],
    ]
    first.terminate()
    second.delete()
    assert [(each.name, each.members) for each in client.networks()] == [("kept", [])]
    client.delete_network("kept")
    with pytest.raises(NotFound):
        client.delete_network("kept")
    with pytest.raises(InvalidParams, match="twice"):
        client.start(network=Network("none", join=[Membership("a"), Membership("a")]))


def test_a_live_capsule_joins_and_leaves_and_all_is_there_after_a_restart(own_daemon):
    with own_daemon.client() as client:
        db = server(client, "task", "db", hostname="one")
        capsule = client.start()
        capsule.set_network(Network("none", join=[Membership("task"), Membership("second")]))
        talking = capsule.spawn("exec 3<>/dev/udp/db/53; echo up; read; echo back >&3; head -c 5 <&3", input=True)
        talking.expect("up")
        before = [each.members for each in client.networks()]
        own_daemon.restart()
        talking.write("\n")
        assert talking.wait().stdout == "up\nback\n"
        assert [sorted(map(repr, each.members)) for each in client.networks()] == [
            sorted(map(repr, each)) for each in before
        ]
        assert ask(capsule, "db") == ask(member(client, "task"), "db") == "one"
        address = out(capsule, "getent hosts db").split()[0]
        capsule.set_network(Network("none", join=[Membership("second")]))
        assert ask(capsule, "db") == ask(capsule, address) == ""
        db.terminate()
        db.resume()
        assert out(db, "getent hosts db")


def test_the_host_name_is_the_capsules_own_and_not_its_snapshots(any_client):
    capsule = any_client.start(hostname="web.example.test")
    look = "uname -n; cat /etc/hostname; getent hosts $(uname -n) | cut -d ' ' -f 1"
    assert out(capsule, look).split() == [capsule.get().hostname] * 2 + ["127.0.1.1"]
    assert out(capsule.fork()[0], "uname -n") == "web.example.test\n"
    capsule.snapshot("saved")
    assert out(any_client.start(image="saved"), look).split() == ["capsule", "capsule", "127.0.1.1"]


def test_networks_leave_no_descriptors(own_daemon):
    def cycle(client):
        network = Network("allowlist", ["localhost:1"], [Membership("task", ["me"])])
        # Each has a directory of its own, so no spare is kept for it.
        capsule = client.start(network=network, directory=f"/work{next(numbers)}")
        capsule.run("getent hosts me; cat </dev/tcp/refused.test/80; cat </dev/tcp/localhost/1")
        capsule.delete()

    numbers = iter(range(9))
    with own_daemon.client() as client:
        cycle(client)
        before = own_daemon.descriptors()
        for _ in range(4):
            cycle(client)
        eventually(lambda: own_daemon.descriptors() <= before)
