"""Networks: downloads, neighbours, secrets and starts."""

import contextlib
import os
import socket
import statistics
import subprocess
import sys

from capsule_client import Membership, Network, SecretMount
from capsuled.network.certificates import make_authority, make_identity

from .harness import Row, benchmark, medians, seconds

MIB = 1024 * 1024
NETWORKS = 200
SOURCE = """import socket, sys
server = socket.create_server((sys.argv[1], int(sys.argv[2]))); print("up", flush=True)
block = bytes(2**20)
while True:
    with server.accept()[0] as peer:
        for _ in range(1024): peer.sendall(block)"""
SINK = """import socket, sys, time
peer, room, total = socket.create_connection((sys.argv[1], int(sys.argv[2]))), bytearray(2**20), 0
start = time.perf_counter()
while count := peer.recv_into(room): total += count
print(total / (time.perf_counter() - start) / 1e6)"""
API = """import http.server, ssl, sys
class Api(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self): self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nok")
server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Api)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); context.load_cert_chain(sys.argv[2])
server.socket = context.wrap_socket(server.socket, server_side=True); print("up", flush=True)
server.serve_forever()"""
CALLER = """import http.client, os, ssl, statistics, sys, time
connection = http.client.HTTPSConnection("localhost", int(sys.argv[1]), context=ssl._create_unverified_context())
times = []
for _ in range(1000):
    start = time.perf_counter()
    connection.request("GET", "/", headers={"Authorization": os.environ.get("KEY", "")})
    assert connection.getresponse().read() == b"ok"
    times.append(time.perf_counter() - start)
print(statistics.median(times))"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return str(reserved.getsockname()[1])


@contextlib.contextmanager
def on_the_host(script, *arguments):
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield
        finally:
            server.terminate()


def figure(capsule, script, *arguments):
    return float(capsule.run(["python3", "-c", script, *arguments], check=True).stdout)


def joined(bench, network, *aliases):
    return bench.client.start(network=Network("none", join=[Membership(network, list(aliases))]))


@benchmark
def downloads(bench):
    port = free_port()
    with on_the_host(SOURCE, "127.0.0.1", port):
        capsule = bench.client.start(network=Network("allowlist", [f"127.0.0.1:{port}"]))
        speed = statistics.median(figure(capsule, SINK, "127.0.0.1", port) for _ in range(5))
    yield Row("A download through an allowlist", speed, least=200, unit="MB/s")
    source, sink = joined(bench, "pair", "source"), joined(bench, "pair")
    alone = bench.client.start()
    for each in (source, alone):
        each.spawn(["python3", "-c", SOURCE, "", "80"], schedule="immediate").expect("up")
    pairs = [(figure(sink, SINK, "source", "80"), figure(alone, SINK, "localhost", "80")) for _ in range(7)]
    between, within = map(statistics.median, zip(*pairs, strict=True))
    yield Row("Between two capsules", between, "loopback", within, least=0.8, unit="MB/s")


@benchmark
def filled_secrets(bench):
    folder, port, authority = bench.scratch(), free_port(), make_authority()
    (folder / "ca.pem").write_text(authority)
    (folder / "identity").write_text(make_identity(authority, "localhost"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_the_host(API, port, folder / "identity"))
        stack.callback(os.environ.update, SSL_CERT_FILE=os.environ.get("SSL_CERT_FILE", ""))
        os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
        bench.process.terminate()
        bench.process.wait()
        bench.start_daemon()
        bench.client.set_secret("key", "a-value-of-the-usual-length-0123456789")
        capsule = bench.client.start(
            secret_mounts=[SecretMount("key", "key", None, "KEY", hosts=[f"localhost:{port}"])]
        )
        python = capsule.run("command -v python3").stdout.strip()
        pairs = [
            (figure(capsule, CALLER, port), float(subprocess.check_output([python, "-c", CALLER, port])))
            for _ in range(3)
        ]
    filled, direct = map(statistics.median, zip(*pairs, strict=True))
    yield Row(
        "What a secret adds to a request on an open connection, over one from the host", filled - direct, most=0.001
    )


@benchmark
def network_starts(bench):
    made = []
    kinds = {
        "no network": None,
        "an allowlist": Network("allowlist", ["example.test"]),
        "a private network": Network("none", join=[Membership("starts")]),
    }
    works = {name: lambda each=each: made.append(bench.client.start(network=each)) for name, each in kinds.items()}
    times = medians(works, 30, pause=0.15)
    for name in list(kinds)[1:]:
        yield Row(f"A start with {name}, now and then", times[name], "with none", times["no network"], most=2)
    for capsule in made:
        capsule.delete()


@benchmark
def many_networks(bench):
    def set_up_and_talk():
        pairs = [(joined(bench, f"n{number}", "db"), joined(bench, f"n{number}")) for number in range(NETWORKS)]
        for number, (server, _) in enumerate(pairs):
            server.spawn(["socat", "-d", "-d", "TCP-LISTEN:80", f"SYSTEM:echo {number}"]).expect("listening")
        answers = [client.spawn("cat </dev/tcp/db/80") for _, client in pairs]
        assert [int(answer.wait().stdout) for answer in answers] == list(range(NETWORKS))

    yield Row(f"{NETWORKS} networks of two capsules, started and each heard", seconds(set_up_and_talk))
