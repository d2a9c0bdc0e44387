"""Tars and images, made from scratch."""

import gzip
import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path

from capsuled.linux.platform import ARCHITECTURE
from support import need

PROGRAMS = "sh cat chmod find id ln ls mkdir mv readlink rm sort stat touch wc true".split()
OCI = "application/vnd.oci.image"


def member(name, content=None, kind=tarfile.REGTYPE, **attributes):
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.size = kind, 0o755, len(content or b"")
    for key, value in attributes.items():
        setattr(entry, key, value)
    return entry, content


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, kind=kind, linkname=target)


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for entry, content in members:
            archive.addfile(entry, io.BytesIO(content or b""))
    return buffer.getvalue()


def busybox(*members):
    need("busybox")
    program = member("bin/busybox", Path(shutil.which("busybox")).read_bytes())
    return tar(program, *(link(f"bin/{name}", "busybox") for name in PROGRAMS), *members)


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def config_of(layers, architecture=ARCHITECTURE, **settings):
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    return json.dumps({"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs}).encode()


class Layout:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob(self, data, kind):
        (self.folder / "blobs/sha256" / digest(data)[7:]).write_bytes(data)
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}

    def manifest(self, layers, **settings):
        stored = [self.blob(gzip.compress(layer, 1, mtime=0), "layer.v1.tar+gzip") for layer in layers]
        config = self.blob(config_of(layers, **settings), "config.v1+json")
        return self.blob(
            json.dumps({"schemaVersion": 2, "config": config, "layers": stored}).encode(), "manifest.v1+json"
        )

    def index(self, *manifests):
        return json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()

    def finish(self, *manifests):
        (self.folder / "index.json").write_bytes(self.index(*manifests))
        return f"oci:{self.folder}"


def oci(folder, layers, **settings):
    layout = Layout(folder)
    return layout.finish(layout.manifest(layers, **settings))


def docker_archive(layers, **settings):
    config = config_of(layers, **settings)
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    manifest = [{"Config": f"{digest(config)[7:]}.json", "RepoTags": ["localhost/test:1"], "Layers": names}]
    files = [*map(member, names, layers, strict=True), member(manifest[0]["Config"], config)]
    return tar(*files, member("manifest.json", json.dumps(manifest).encode()))


def base_image():
    """A root with all of busybox, whose /bin is a link as in Debian, and with a user."""
    need("busybox")
    names = subprocess.check_output(["busybox", "--list"], text=True).split()
    folders = [member(name, kind=tarfile.DIRTYPE, mode=mode) for name, mode in (("tmp", 0o1777), ("root", 0o700))]
    return tar(
        member("usr/bin/busybox", Path(shutil.which("busybox")).read_bytes()),
        *(link(f"usr/bin/{name}", "busybox") for name in names if name != "busybox"),
        link("bin", "usr/bin"),
        *folders,
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/tmp:/bin/sh\n"),
        member("etc/group", b"root:x:0:\napp:x:1001:\n"),
    )
