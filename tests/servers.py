"""Servers and a package repository for the tests, on loopback."""

import contextlib
import functools
import http.server
import socket
import subprocess
import threading

from support import BIN


class Handler(http.server.SimpleHTTPRequestHandler):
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


@contextlib.contextmanager
def serving_ssh(folder, address="127.0.0.1"):
    """Gives its port, and the command that logs in to it."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    settings = [f"ListenAddress={address}:{port}", f"HostKey={folder}/host", f"AuthorizedKeysFile={folder}/user.pub"]
    settings += ["StrictModes=no", "PidFile=none", "UsePAM=no", "PasswordAuthentication=no"]
    settings += [f'ForceCommand=PATH={BIN}:$PATH sh -c "$SSH_ORIGINAL_COMMAND"']
    own_run = 'mount -t tmpfs -o mode=755 x /run && mkdir /run/sshd && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", own_run, "sh", "/usr/sbin/sshd", "-De", "-f", "/dev/null"]
    with subprocess.Popen([*argv, *(f"-o{each}" for each in settings)], stderr=subprocess.PIPE) as server:
        try:
            server.stderr.readline()
            options = f"-oStrictHostKeyChecking=no -oUserKnownHostsFile={folder}/known -oBatchMode=yes -oLogLevel=ERROR"
            yield port, f"ssh -F /dev/null -i {folder}/user {options}"
        finally:
            server.terminate()
