import os
import socket
import subprocess
import sys

import psutil
import pytest

from capsule_client import Conflict, Network, Unsupported
from servers import serving
from support import USER_ID, Daemon, acting_as, eventually, is_alive, need, needs_root, out


@pytest.fixture
def site(scratch):
    need("curl")
    (scratch / "page").write_text("hello")
    with serving(scratch) as port:
        yield port


def fetch(capsule, *words):
    return capsule.run(["curl", "-sS", "-w", " %{http_code}", *words])


def test_an_allowed_port_of_the_hosts_loopback_is_reached_and_the_rest_is_logged(any_daemon, any_client, site):
    capsule = any_client.start(network=Network("allowlist", [f"LocalHost.:{site}"]))
    assert fetch(capsule, f"localhost:{site}/page", f"127.0.0.1:{site}/page").stdout == "hello 200" * 2
    assert fetch(capsule, f"127.0.0.2:{site}/page").exit_code == 7
    assert fetch(capsule, "refused.test").exit_code
    assert '"destination":"refused.test:80"' in any_daemon.log.read_text()


def test_the_list_of_a_live_capsule_changes_and_cuts_connections(capsule):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        capsule.set_network(Network("allowlist", [address]))
        hanging = capsule.spawn(["curl", f"http://{address}/"])
        with server.accept()[0]:
            capsule.set_network(Network("allowlist", []))
            assert hanging.wait().exit_code in (52, 56)
    capsule.set_network(Network("none"))
    assert capsule.get().network.mode == "none"
    with pytest.raises(Unsupported):
        capsule.set_network(Network("full"))


ECHO = """import socket, sys
server = socket.create_server((sys.argv[1], 8000), family=socket.getaddrinfo(sys.argv[1], 0)[0][0])
print("up", flush=True)
while True:
    with server.accept()[0] as peer: peer.sendall(peer.makefile("rb").read()[::-1])"""


def ask(connection, data=b"abc"):
    with connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answer:
            return answer.read()


@pytest.mark.parametrize("inner", ["127.0.0.1", "::1"])
def test_a_forwarded_port_lasts_as_long_as_its_capsule(any_capsule, inner):
    any_capsule.spawn(["python3", "-c", ECHO, inner]).expect("up")
    address, data = any_capsule.forward_port(8000), os.urandom(3_000_000)
    assert any_capsule.forward_port(8000) == address
    assert ask(socket.create_connection((address.host, address.port)), data) == data[::-1]
    with pytest.raises(Conflict):
        any_capsule.forward_port(8001, address.port)
    any_capsule.terminate()
    eventually(
        lambda: address.port not in [c.laddr.port for c in psutil.net_connections("tcp") if c.status == "LISTEN"]
    )


RESETTER = """import socket, struct
server = socket.create_server(("127.0.0.1", 8000))
print("up", flush=True)
connection, _ = server.accept()
connection.sendall(b"part")
connection.recv(1)
connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
connection.close()
"""


@pytest.mark.parametrize("cause", ["server", "daemon"])
def test_a_broken_forwarded_connection_does_not_look_whole(own_daemon, cause):
    with own_daemon.client() as client:
        capsule = client.start()
        capsule.spawn(["python3", "-c", RESETTER]).expect("up")
        with socket.create_connection(("127.0.0.1", capsule.forward_port(8000).port)) as connection:
            assert connection.recv(4) == b"part"
            connection.send(b".") if cause == "server" else own_daemon.crash()
            with pytest.raises(ConnectionResetError):
                connection.recv(1)


@needs_root
def test_only_the_caller_and_root_may_use_a_forwarded_port(daemon):
    with daemon.client(USER_ID) as mine, daemon.client(USER_ID + 1) as theirs:
        capsule = mine.start()
        capsule.spawn(["python3", "-c", ECHO, "127.0.0.1"]).expect("up")
        port = capsule.forward_port(8000).port
        with acting_as(USER_ID):
            assert ask(socket.create_connection(("127.0.0.1", port))) == b"cba"
        with acting_as(USER_ID + 1), socket.create_connection(("127.0.0.1", port)) as refused:
            assert refused.recv(1) == b""
        # The daemon connects as its caller, not as root.
        nosy = theirs.start(network=Network("allowlist", [f"127.0.0.1:{port}"]))
        assert fetch(nosy, "-m", "20", f"http://127.0.0.1:{port}/").exit_code != 28


OWN_NETWORK = """
ip link set lo up && ip link add near type veth peer name far && ip link set far up && ip link set near up &&
ip address add 192.0.2.2/24 dev near && ip route add default via 192.0.2.1 &&
ip address add 198.51.100.1/32 dev lo && ip address add 169.254.7.7/32 dev lo && exec "$@"
"""
PROBE = """import socket, sys
for host in sys.argv[1:]:
    for device in (b"", b"near"):
        with socket.socket() as s:
            s.settimeout(2); s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
            print(host, s.connect_ex((host, 8000)) == 0)"""


@needs_root
def test_full_reaches_the_outside_but_not_the_hosts_own_addresses(scratch):
    """The daemon, and the server that stands for the outside, live in a network namespace of the test's."""
    need("pasta", "nft", "ip")
    daemon = Daemon(scratch)
    daemon.prefix = ["unshare", "--net", "sh", "-c", OWN_NETWORK, "sh"]
    daemon.start()
    argv = ["nsenter", "--net", "-t", str(daemon.process.pid), sys.executable, "-c", ECHO, "0.0.0.0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as server, daemon.client() as client:
        try:
            server.stdout.readline()
            capsule = client.start(network=Network("full"))
            helpers = [p for p in psutil.process_iter(["name"]) if p.info["name"].startswith(("pasta", "passt"))]
            hosts = ["198.51.100.1", "127.0.0.1", "169.254.7.7", "0.0.0.0"]
            seen = out(capsule, ["python3", "-c", PROBE, *hosts], elevated=True).splitlines()
            assert seen == [f"{host} {host == hosts[0]}" for host in hosts for _ in range(2)]
            assert capsule.run(["python3", "-c", "import socket; socket.socket(17, 3)"], elevated=True).exit_code == 1
            capsule.delete()
            eventually(lambda: not all(map(is_alive, helpers)))
        finally:
            server.kill()
            daemon.stop()


def test_a_server_learns_that_its_client_has_left(capsule):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        capsule.set_network(Network("allowlist", [address]))
        waiting = capsule.spawn(["curl", f"http://{address}/"])
        with server.accept()[0] as peer, peer.makefile("rb") as request:
            assert request.readline().startswith(b"GET")
            waiting.cancel()
            assert request.read().endswith(b"\r\n\r\n")
