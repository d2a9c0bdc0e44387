"""A world for capsules to reach: a network namespace with no way out, its names, its servers and a daemon in it."""

import contextlib
import gzip
import http.server
import os
import socket
import ssl
import subprocess
import threading
from compression import zstd

import wsproto
from wsproto import events

from capsule_client.wire.descriptors import closing
from capsuled.linux.process import CLONE_NEWNET, setns, unshare
from capsuled.network.certificates import make_authority, make_identity
from support import Daemon, eventually, need, scratch_folder

# Both are addresses of the namespace's loopback.
PUBLIC, PRIVATE = "11.22.33.44", "10.1.2.3"
HOSTS = f"127.0.0.1 localhost\n{PUBLIC} api.test other.test open.wild.test\n{PRIVATE} inner.wild.test\n"
SET_UP = f"""
ip link set lo up && ip address add {PUBLIC}/32 dev lo && ip address add {PRIVATE}/32 dev lo &&
ip link add near type veth peer name far && ip link set far up && ip link set near up &&
ip address add 192.0.2.2/24 dev near && ip route add default via 192.0.2.1
"""


class Api(http.server.BaseHTTPRequestHandler):
    """Notes each request. It answers `hello`, or echoes the Authorization header in the way that the path names."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        """Answers before it reads, and then reads only if that was a success."""
        status = int(self.path.strip("/"))
        self.wfile.write(b"HTTP/1.1 %d Early\r\nContent-Length: 0\r\n\r\n" % status)
        self.close_connection = status != 200
        if status == 200:
            self.server.requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))

    def do_GET(self):
        self.server.requests.append((self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        said = self.headers.get("Authorization", "").encode()
        match way := self.path.strip("/"):
            case "echo":
                self.answer(said, {"X-Echo": said.decode()})
            case "gzip" | "zstd" | "br":
                self.answer(
                    {"gzip": gzip.compress, "zstd": zstd.compress, "br": bytes}[way](said), {"Content-Encoding": way}
                )
            case "pieces":
                self.stream(bytes([byte]) for byte in said)
            case "events" | "v1/messages":
                self.stream(self.events())
            case "short.gz":
                self.answer(gzip.compress(said)[:-9], {"Content-Encoding": "gzip"})
            case "short":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\npart")
                self.close_connection = True
            case "socket":
                self.echo_over_websocket(said)
            case _:
                self.answer(*self.server.pages.get(self.path.partition("?")[0], (b"hello\n", {})))

    do_POST = do_HEAD = do_GET

    def answer(self, body, headers):
        self.send_response(200)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def stream(self, pieces):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def events(self):
        yield self.server.events[0]
        self.server.may_go_on.wait(60)
        yield self.server.events[1]

    def echo_over_websocket(self, said):
        peer = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        peer.initiate_upgrade_connection([(k.encode(), v.encode()) for k, v in self.headers.items()], self.path)
        self.wfile.write(peer.send(events.AcceptConnection()))
        while not any(isinstance(event, events.Message) for event in peer.events()):
            peer.receive_data(self.rfile.read1() or None)
        half = len(said) // 2
        self.wfile.write(peer.send(events.TextMessage(said[:half].decode(), message_finished=False)))
        self.wfile.write(peer.send(events.TextMessage(said[half:].decode())))
        self.wfile.write(peer.send(events.CloseConnection(1000)))
        self.close_connection = True

    def log_message(self, *_):
        pass


class QuietServer(http.server.ThreadingHTTPServer):
    def handle_error(self, *_):
        """A client that is refused, or that leaves, is what many tests are about."""


class World:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.authority = make_authority()
        (folder / "ca.pem").write_text(self.authority[self.authority.index("-----BEGIN CERTIFICATE") :])
        (folder / "hosts").write_text(HOSTS)
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self._home = stack.enter_context(closing(os.open("/proc/thread-self/ns/net", os.O_RDONLY)))
        unshare(CLONE_NEWNET)
        try:
            self._namespace = stack.enter_context(closing(os.open("/proc/thread-self/ns/net", os.O_RDONLY)))
            subprocess.run(SET_UP, shell=True, check=True)
        finally:
            setns(self._home, CLONE_NEWNET)

    @contextlib.contextmanager
    def entered(self):
        """Sockets and processes that are made during the block are in the world."""
        setns(self._namespace, CLONE_NEWNET)
        try:
            yield
        finally:
            setns(self._home, CLONE_NEWNET)

    def serve(self, port, certified=None, authority=None):
        """Start an `Api` on all of the world's addresses, with TLS if a name is `certified`."""
        with self.entered():
            server = self._stack.enter_context(QuietServer(("0.0.0.0", port), Api))
        server.requests, server.pages, server.may_go_on = [], {}, threading.Event()
        if certified:
            (self.folder / "identity").write_text(make_identity(authority or self.authority, certified))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.folder / "identity")
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._stack.callback(server.shutdown)
        return server

    def listen(self, port, kind=socket.SOCK_STREAM):
        with self.entered():
            made = socket.socket(socket.AF_INET, kind)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        made.bind(("0.0.0.0", port))
        if kind == socket.SOCK_STREAM:
            made.listen()
        return made

    def spawn(self, *argv):
        """Run a program in the world, with its names, until the world ends."""
        process = self._stack.enter_context(subprocess.Popen([*self.prefix(), *argv], stdout=subprocess.DEVNULL))
        self._stack.callback(process.terminate)

    def prefix(self, *variables):
        names = f'for f in hosts resolv.conf; do mount --bind {self.folder}/$f /etc/$f || exit; done; exec "$@"'
        unset = [
            f"--unset={case(name)}_{case('proxy')}"
            for name in ("http", "https", "no")
            for case in (str.lower, str.upper)
        ]
        enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._namespace}", "unshare", "--mount"]
        return [*enter, "sh", "-c", names, "sh", "env", *unset, *variables]

    def start_proxy(self, *settings):
        """Start tinyproxy, and return its address with a login, and its log."""
        need("tinyproxy")
        log = self.folder / "proxy.log"
        own = ["Port 3128", "Listen 127.0.0.1", "BasicAuth me pass-word", f'LogFile "{log}"', "LogLevel Connect"]
        (self.folder / "proxy.conf").write_text("\n".join([*own, *settings, ""]))
        self.spawn("tinyproxy", "-d", "-c", self.folder / "proxy.conf")
        self.await_port(3128)
        return "http://me:pass%2Dword@localhost:3128", log

    def await_port(self, port):
        def is_open():
            with self.entered(), socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(is_open)

    def start_daemon(self, *variables, ids=None, config=""):
        """By default it trusts the world's authority."""
        folder = self._stack.enter_context(scratch_folder())
        daemon = Daemon(folder, ids, config)
        os.chown(folder, daemon.uid, daemon.uid)
        daemon.prefix = [*self.prefix(*variables or [f"SSL_CERT_FILE={self.folder}/ca.pem"]), *daemon.prefix]
        daemon.start()
        self._stack.callback(daemon.crash)
        self._stack.callback(daemon.stop)
        return daemon


@contextlib.contextmanager
def new_world():
    need("ip", "curl")
    with scratch_folder() as folder, contextlib.ExitStack() as stack:
        yield World(folder, stack)
