"""Servers and a package repository for the tests, on loopback."""

import contextlib
import functools
import http.server
import subprocess
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        body = f"{self.headers['Host']} {self.headers['Proxy-Connection']} ".encode()
        body += self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def publish(repository, name, script=":", depends=None):
    """Add a package whose one program prints its name, and whose install script is given."""
    source = repository / f"{name}.source"
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: for tests\n"
    files = {
        "DEBIAN/control": control + (f"Depends: {depends}\n" if depends else ""),
        "DEBIAN/postinst": f"#!/bin/sh\n{script}\n",
        f"usr/bin/{name}": f"#!/bin/sh\necho {name}\n",
    }
    for path, text in files.items():
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_text(text)
        (source / path).chmod(0o755)
    build = f"dpkg-deb --root-owner-group -b {source} {name}.deb && dpkg-scanpackages . >Packages"
    subprocess.run(build, shell=True, cwd=repository, check=True, capture_output=True)
