"""Downloading a file for `ADD`. The helper takes a capsule's network, and becomes its root, shut in the new layer."""

import calendar
import email.utils
import encodings.idna  # noqa: F401 - nothing can be imported later
import hashlib
import http.client
import os
import ssl
import urllib.request

from ....link.build_messages import Fetch
from ....link.conventions import RESOLVER
from ....link.failures import Failure
from ....link.state_paths import layer_folder
from ....linux import process
from ....linux.idmap import IdMap
from ...identity import Identities
from ...sealing import forbid_imports
from ...serving import Request
from .records import BLOCK

SILENCE_SECONDS = 120
SETTINGS = {"resolv.conf": f"nameserver {RESOLVER}\n", "nsswitch.conf": "hosts: dns\n"}


def _confine(request: Request[Fetch, int]) -> None:
    ids, folder = IdMap(request.fields["ids"]), layer_folder(request.fields["scratch"])
    os.makedirs(f"{folder}/etc")
    os.mkdir(f"{folder}/root")
    os.chown(f"{folder}/root", ids.outside(0), ids.outside(0))
    for name, text in SETTINGS.items():
        with open(f"{folder}/etc/{name}", "wb") as file:
            file.write(text.encode())
    os.chdir(folder)
    forbid_imports()
    process.setns(request.fds[0], process.CLONE_NEWUSER | process.CLONE_NEWNET)
    process.close_all_but(request.link.socket.fileno())
    Identities(ids).assume_root()
    os.chroot(".")
    process.capset([])
    process.die_with_parent()


def _save(answer: http.client.HTTPResponse, fields: Fetch) -> int:
    path, size = f"/root/{fields['name']}", 0
    algorithm, _, expected = fields["checksum"].partition(":")
    digest = hashlib.new(algorithm or "sha256")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        while block := answer.read(BLOCK):
            digest.update(block)
            size += file.write(block)
            if (disk := os.statvfs("/")).f_bavail * disk.f_frsize < fields["floor"]:
                raise Failure("the file does not fit above the floor of free disk", "limitExceeded")
    if answer.length:
        raise Failure("the download was cut short")
    if expected and digest.hexdigest() != expected:
        raise Failure(f"the download has the checksum {algorithm}:{digest.hexdigest()}")
    if date := email.utils.parsedate(answer.headers.get("Last-Modified")):
        os.utime(path, (calendar.timegm(date),) * 2)
    return size


def fetch(request: Request[Fetch, int]) -> None:
    fields = request.fields
    context = ssl.create_default_context(cadata=fields["trusted"] or None)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    _confine(request)
    try:
        with opener.open(fields["url"], timeout=SILENCE_SECONDS) as answer:
            size = _save(answer, fields)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Failure(f"the download failed: {error}") from None
    request.reply(size)
